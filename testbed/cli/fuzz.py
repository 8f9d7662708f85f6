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
from testbed.cli.terminal import complain, progress_bar, say
from testbed.core.errors import InputError

if TYPE_CHECKING:
    from testbed.tools.fuzz.campaign import Report

_BASE = "A scenario whose components and settings every generated one takes."
_KEEP_GOING = "Go on after a failure, and shrink one of each kind."


def command(
    base: Annotated[str | None, Argument(metavar="[BASE]", help=_BASE)] = None,
    engine: Annotated[str | None, Option(metavar="KIND", help="builtin, vllm or sglang.")] = None,
    seeds: Annotated[int, Option(min=1, max=10**12, metavar="N", help="How many to try.")] = 500,
    first_seed: Annotated[int, Option(min=0, metavar="S", help="The first to try.")] = 0,
    fault: Annotated[
        list[str] | None, Option(metavar="NAME", help="Plant this one of `testbed faults`.")
    ] = None,
    out: Annotated[Path | None, Option(metavar="DIR", help="Save shrunk failures here.")] = None,
    strict: Annotated[bool, Option("--strict", help="Fail on known findings too.")] = False,
    keep_going: Annotated[bool, Option("--keep-going", help=_KEEP_GOING)] = False,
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
    from testbed.tools.fuzz.campaign import Mode, campaign

    started = time.perf_counter()
    held = Base.read(base, overrides, allow_plugins, engine).with_faults(fault or [])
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
        chosen, mode = range(first_seed, first_seed + seeds), Mode(strict, keep_going)
        advance = progress(seeds) if progress else lambda: None
        report = campaign(chosen, held, backends, workers, scheduler, advance, mode)
    wall_s = time.perf_counter() - started
    saved, unwritable = _save(report, out)
    if as_json:
        print(json.dumps(_summary(report, saved) | {"wall_s": wall_s}, indent=2))
    else:
        flags = ["--backend", backends[-1], *["--allow-plugins"] * allow_plugins]
        if report.finding:
            say(f"Seed {report.finding.seed} failed; {report.seeds:,} seeds took {wall_s:.1f} s.")
        else:
            say(f"{report.seeds:,} seeds passed in {wall_s:.1f} s on {' and '.join(backends)}.")
        say(*_failures(report, saved, flags, out), *_counts(report, saved), *_coverage(report))
    if unwritable:
        complain(f"error: {unwritable}")
    if report.finding or unwritable:
        raise typer.Exit(1 if report.finding else 2)


def _save(report: "Report", out: Path | None) -> tuple[dict[str, Path], InputError | None]:
    """The files by kind of finding, and what kept the others from being written."""
    saved = {}
    try:
        for kind, finding in report.findings.items():
            if out and report.mode.shrinks(finding):
                saved[kind] = finding.save(out)
    except InputError as error:
        return saved, error
    return saved, None


def _failures(
    report: "Report", saved: dict[str, Path], flags: list[str], out: Path | None
) -> list[str]:
    lines = []
    for finding in filter(report.mode.fails_on, report.findings.values()):
        lines += ["", *finding.message.split("\n"), "", *finding.as_yaml().split("\n")]
        if path := saved.get(finding.kind):
            lines.append(f"Replay it: {shlex.join(['testbed', 'run', str(path), *flags])}")
        else:
            lines.append("Not saved." if out else "Not saved; --out DIR saves it.")
    return lines


def _counts(report: "Report", saved: dict[str, Path]) -> list[str]:
    lines = []
    for kind, finding in report.findings.items():
        if not report.mode.stops_at(finding):
            what = "Known finding" if finding.known else "New failure"
            where = f": {saved[kind]}" if kind in saved else ""
            lines.append(f"{what} {kind}, in {report.failed[kind]:,} seeds{where}")
    if report.refused:
        lines.append(f"The engine refused {report.refused:,} seeds, the first so: {report.refusal}")
    return lines


def _coverage(report: "Report") -> list[str]:
    if report.stopped:
        return []
    states, missed = report.states, report.never_reached()
    rarest = ", ".join(f"{name} ({n:,})" for name, n in report.reached.most_common()[:-6:-1])
    return [
        f"They reached {len(states) - len(missed)} of {len(states)} rare states.",
        *textwrap.wrap(rarest and f"The rarest, in seeds: {rarest}", 100),
        *(f"Never reached: {name} ({states[name]})" for name in missed),
    ]


def _summary(report: "Report", saved: dict[str, Path]) -> dict[str, object]:
    files = {kind: str(path) for kind, path in saved.items()}
    failure = report.finding
    return {
        "seeds": report.seeds,
        "refused": report.refused,
        "failure": failure and failure._asdict() | {"file": files.get(failure.kind)},
        "findings": [
            {"invariant": finding.invariant, "known": bool(finding.known), "file": files.get(kind)}
            | {"kind": kind, "seed": finding.seed, "seeds": report.failed[kind]}
            for kind, finding in report.findings.items()
        ],
        "counters": dict(sorted(report.reached.items())),
        "never_reached": report.never_reached(),
    }
