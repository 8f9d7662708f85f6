"""`testbed fuzz`."""

import json
import shlex
import textwrap
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from testbed.cli import options
from testbed.cli.terminal import progress_bar, say

if TYPE_CHECKING:
    from testbed.tools.fuzz.campaign import Report

_BASE = "A scenario whose components and settings every generated one takes."


def command(
    base: Annotated[str | None, Argument(metavar="[BASE]", help=_BASE)] = None,
    seeds: Annotated[int, Option(min=1, max=10**12, metavar="N", help="How many to try.")] = 500,
    first_seed: Annotated[int, Option(min=0, metavar="S", help="The first to try.")] = 0,
    fault: Annotated[
        list[str] | None, Option(metavar="NAME", help="Plant this one of `testbed faults`.")
    ] = None,
    out: Annotated[Path | None, Option(metavar="DIR", help="Save a shrunk failure here.")] = None,
    overrides: options.Overrides = None,
    backend: options.Backend = "cpu",
    compare: Annotated[
        str | None, Option(metavar="B", help="Demand the same digests of this back end.")
    ] = None,
    workers: options.Workers = None,
    scheduler: options.Scheduler = None,
    as_json: options.Json = False,
    allow_plugins: options.AllowPlugins = False,
) -> None:
    """Run generated scenarios under every invariant, and shrink the first that fails."""
    from testbed.backends import resolve
    from testbed.faults import find
    from testbed.tools.fuzz.base import Base
    from testbed.tools.fuzz.campaign import campaign

    started = time.perf_counter()
    held = Base.read(base, overrides, allow_plugins).with_faults(fault or [])
    for name in held.keys.get("faults", ()):
        find(name)
    backends: tuple[str, ...] = (backend, compare) if compare else (backend,)
    if not scheduler:  # a cluster may have GPUs that we lack
        backends = tuple(map(resolve, backends))
    if out:
        out.mkdir(parents=True, exist_ok=True)
    if held.keys and not as_json:
        say("Held fixed: " + ", ".join(f"{key}={value}" for key, value in held.keys.items()))
    with progress_bar("seeds") as progress:
        chosen = range(first_seed, first_seed + seeds)
        advance = progress(seeds) if progress else lambda: None
        report = campaign(chosen, held, backends, workers, scheduler, advance)
    wall_s = time.perf_counter() - started
    saved = report.finding.save(out) if out and report.finding else None
    if as_json:
        print(json.dumps(_summary(report, saved) | {"wall_s": wall_s}, indent=2))
    elif finding := report.finding:
        say(f"Seed {finding.seed} failed, after {report.seeds:,} seeds in {wall_s:.1f} s.", "")
        say(*finding.message.split("\n"), "", *finding.as_yaml().split("\n"))
        replay = ["testbed", "run", str(saved), "--backend", backends[-1]]
        replay += ["--allow-plugins"] * allow_plugins
        say(f"Replay it: {shlex.join(replay)}" if saved else "Not saved; --out DIR saves it.")
    else:
        say(f"{report.seeds:,} seeds passed in {wall_s:.1f} s on {' and '.join(backends)}.")
        say(*_coverage(report))
    if report.finding:
        raise typer.Exit(1)


def _coverage(report: "Report") -> list[str]:
    from testbed.core.probe import COUNTERS

    missed = report.never_reached()
    rarest = ", ".join(f"{name} ({n:,})" for name, n in report.reached.most_common()[:-6:-1])
    return [
        f"They reached {len(COUNTERS) - len(missed)} of {len(COUNTERS)} rare states.",
        *textwrap.wrap(rarest and f"The rarest, in seeds: {rarest}", 100),
        *(f"Never reached: {name} ({COUNTERS[name]})" for name in missed),
    ]


def _summary(report: "Report", saved: Path | None) -> dict[str, object]:
    finding = report.finding
    return {
        "seeds": report.seeds,
        "failure": finding and finding._asdict() | {"file": saved and str(saved)},
        "counters": dict(sorted(report.reached.items())),
        "never_reached": report.never_reached(),
    }
