"""`testbed sweep`."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

from testbed.cli import options
from testbed.cli.terminal import aligned, complain, progress_bar, say
from testbed.results.display import estimate
from testbed.results.summary import SEARCHED

_SHOWN = (
    *SEARCHED.values(),
    "completed_share",
    "ttft_ms.p99",
    "tpot_ms.mean",
    "output_tokens_per_s",
    "cache_hit_share",
    "goodput.share",
)


def command(
    scenario: options.Scenario,
    vary: Annotated[
        list[str] | None, Option(metavar="a.b=1,2,3", help="An axis of the grid. Repeatable.")
    ] = None,
    seeds: Annotated[
        str | None, Option(metavar="N|A,B,...", help="How many seeds for each point, or which.")
    ] = None,
    out: Annotated[
        Path | None, Option(metavar="DIR", help="Save here, and resume from here.")
    ] = None,
    search: Annotated[
        str | None,
        Option(
            metavar="rate|pool|replicas", help="Find the highest rate, or the least of the others."
        ),
    ] = None,
    limit: Annotated[
        list[str] | None, Option(metavar="ttft_ms.p99=200", help="What a search must keep within.")
    ] = None,
    between: Annotated[str | None, Option(metavar="LOW,HIGH", help="Where to search.")] = None,
    trace: options.Trace = None,
    backend: options.Backend = "auto",
    engine: options.Engine = None,
    overrides: options.Overrides = None,
    workers: options.Workers = None,
    scheduler: options.Scheduler = None,
    as_json: options.Json = False,
    allow_plugins: options.AllowPlugins = False,
) -> None:
    """Run a grid over scenario keys and seeds; exit 1 if a run failed."""
    from testbed.scenario.read import Draft
    from testbed.tools.sweep import Sweep

    listed = options.numbers("--seeds", seeds, int)
    sweep = Sweep(
        Draft.of(scenario, trace).changed(overrides).with_engine(engine),
        vary,
        listed[0] if listed and "," not in str(seeds) else listed,
        backend=backend,
        search=search,
        limits=limit,
        between=options.numbers("--between", between, float),
        allow_plugins=allow_plugins,
    )
    with progress_bar("runs", plain_lines=sweep.runs > 1) as progress:
        table = sweep.run(out, workers, scheduler, progress)
    if sweep.resumed:
        complain(f"{sweep.resumed:,} runs were already finished")
    rows, keys = table.to_dict("records"), list(sweep.axes)
    if as_json:
        print(table.to_json(orient="records", indent=2, double_precision=15))
    elif table["seeds"].any():
        metrics = [name for name in _SHOWN if name in table]
        cells = [
            [*(f"{row[key]!s:.40}" for key in keys), str(row["seeds"])]
            + [_estimate(row, name) for name in metrics]
            for row in rows
        ]
        say(*aligned([[*keys, "seeds", *metrics], *cells]))
        if table["seeds"].max() > 1:
            say("+- is the 95% confidence interval of the mean over seeds")
        if "at_bound" in table and table["at_bound"].any():
            say("* the limits still held at the end of the range that was searched")
        if out:
            say(f"Saved in {out / 'sweep.csv'}")
    for row in rows:
        if row["failed"]:
            point = "".join(f" {key}={row[key]}" for key in keys)
            which = f"{row['failed']} failed{point and ' at'}{point}: " if sweep.runs > 1 else ""
            complain(f"{which}{row['error']}")
    if table["failed"].any():
        raise typer.Exit(1)


def _estimate(row: dict[Any, Any], name: str) -> str:
    bound = "*" if name in SEARCHED.values() and row["at_bound"] else ""
    return estimate(row[name], row[f"{name}_ci_high"], "+-") + bound
