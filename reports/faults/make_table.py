"""Fuzzes each fault, saves its shrunk scenario beside this file, and prints the table's rows."""

import sys
import time
from pathlib import Path

from testbed.faults.catalogue import FAULTS
from testbed.tools.fuzz.base import Base
from testbed.tools.fuzz.campaign import Mode, try_seeds
from testbed.tools.fuzz.generate import generate
from testbed.tools.fuzz.trial import try_scenario

try_seeds(range(30), Base(), mode=Mode(keep_going=True))  # loads the kernels
for fault in map(FAULTS.get, sys.argv[1:] or FAULTS):
    started, base = time.process_time(), Base().with_faults([fault.name])
    broken = ((s, try_scenario(generate(s, base), ("cpu",)).invariant) for s in range(2000))
    seed = next((seed for seed, invariant in broken if invariant == fault.invariant), None)
    if seed is None:
        sys.exit(f"{fault.name} was not caught")
    finding = try_seeds(range(seed, seed + 1), base).finding
    Path(__file__).with_name(f"{fault.name}.yaml").write_text(finding.as_yaml())
    cells = (
        f"{fault.finding} ({fault.source.rpartition('/')[2]})",
        f"`{fault.name}`{' ?' * fault.doubtful}",
        f"`{finding.invariant}`",
        seed + 1,
        f"{time.process_time() - started:.1f}",
        f"[{len(finding.as_yaml().splitlines())} lines](faults/{fault.name}.yaml)",
    )
    print("|", " | ".join(map(str, cells)), "|", flush=True)
