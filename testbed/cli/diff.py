"""`testbed diff`."""

from pathlib import Path
from typing import Annotated

import typer

from testbed.cli.terminal import say

RunDir = Annotated[Path, typer.Argument(metavar="RUN_DIR")]


def command(first: RunDir, second: RunDir) -> None:
    """Name the first step and token at which two runs part; exit 1 if they do."""
    from testbed.results.diff import differences, scenario_differences
    from testbed.results.run import load

    a, b = load(first), load(second)
    found = differences(a, b)
    if not found:
        say(f"The runs are the same: {len(a.steps):,} steps, digest {a.summary['digest']}")
        return
    changes = [f"  {change}" for change in scenario_differences(a, b)]
    if len(changes) > 20:
        changes[20:] = [f"  and {len(changes) - 20:,} more"]
    say("The runs differ.", *found, "scenarios:" if changes else "scenarios: the same", *changes)
    raise typer.Exit(1)
