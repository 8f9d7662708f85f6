"""`testbed compare`."""

from pathlib import Path
from typing import Annotated

import typer

from testbed.cli import options
from testbed.cli.terminal import aligned, complain, say
from testbed.results.display import figure


def command(
    run: Annotated[Path, typer.Argument(metavar="RUN_DIR")],
    measured: Annotated[
        Path, typer.Argument(metavar="MEASURED", help="Request times from a real server.")
    ],
    tolerance: Annotated[
        float | None, typer.Option(min=0, metavar="PERCENT", help="Exit 1 if an error is larger.")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Compare a run's latencies with those of measured requests."""
    from testbed.results.run import load

    table = load(run).compare(measured)
    if as_json:
        print(table.to_json(orient="records", indent=2))
    else:
        rows = [
            [f"{metric} {statistic}", figure(ours), figure(theirs), f"{error:+.2f}%"]
            for metric, statistic, ours, theirs, error in table.itertuples(index=False)
        ]
        say(*aligned([["", "simulated", "measured", "error"], *rows]))
    errors = table["error_percent"].abs()
    if tolerance is not None and (errors > tolerance).any():
        complain(f"the largest error, {errors.max():.2f}%, is over the tolerance of {tolerance:g}%")
        raise typer.Exit(1)
