"""`testbed faults`."""

import json
import textwrap

from testbed.cli import options
from testbed.cli.terminal import say


def command(as_json: options.Json = False) -> None:
    """List the faults that `testbed fuzz --fault` and a scenario's `faults` can plant."""
    from testbed.faults.catalogue import CAVEAT, FAULTS, NOT_PLANTED

    if as_json:
        keys = ("name", "finding", "source", "doubtful", "invariant", "part")
        rows = [{key: getattr(fault, key) for key in keys} for fault in FAULTS.values()]
        return print(json.dumps(rows, indent=2))
    for fault in FAULTS.values():
        say(
            f"{fault.name + ' ?' * fault.doubtful:<25}{fault.finding}",
            f"{'':<25}caught by {fault.invariant}; from {fault.source}",
        )
    say(
        "",
        *textwrap.wrap(CAVEAT, 100),
        "",
        "Not planted: two races between GPU streams, which the design rules out.",
    )
    say(*(f"  {race}: here {remedy}" for race, remedy in NOT_PLANTED.items()))
