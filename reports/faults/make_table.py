"""Fuzzes each fault, saves its shrunk scenario beside this file, and prints the table's rows."""

import json
import subprocess
import sys
from pathlib import Path

from testbed.faults.catalogue import FAULTS
from testbed.tools.fuzz.finding import Finding

for fault in FAULTS.values():
    command = [sys.executable, "-m", "testbed", "fuzz", "--fault", fault.name, "--json"]
    result = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=False).stdout)
    if not result["failure"]:
        sys.exit(f"{fault.name} was not caught")
    finding = Finding(*(result["failure"][field] for field in Finding._fields))
    Path(__file__).with_name(f"{fault.name}.yaml").write_text(finding.as_yaml())
    requests = len(finding.scenario["workload"]["requests"])
    cells = (
        f"{fault.finding} ({fault.source.partition('/')[2]})",
        f"`{fault.name}`{' ?' * fault.doubtful}",
        f"`{finding.invariant}`",
        result["seeds"],
        f"{result['wall_s']:.1f}",
        f"[{requests} request{'s' * (requests > 1)}](faults/{fault.name}.yaml)",
    )
    print("|", " | ".join(map(str, cells)), "|", flush=True)
