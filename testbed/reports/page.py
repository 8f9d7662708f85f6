"""One self-contained HTML page from runs and sweeps."""

import base64
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from testbed import figures
from testbed.core.overwriting import Made, checked_target
from testbed.figures import style
from testbed.figures.summaries import HEADLINE, METRICS
from testbed.figures.waits import waits
from testbed.results import sources
from testbed.results.atomic import write_file
from testbed.results.diff import settings
from testbed.results.display import estimate, figure, sequence_name, setup, shortened
from testbed.results.markup import Html, preformatted, table, tag
from testbed.results.run import Run
from testbed.results.summary import COMPLETED, SEARCHED, completed_latencies, statistics
from testbed.results.summary_html import differences_html, setups_html, summaries_html, summary_html
from testbed.scenario.yaml_io import dump_yaml

# The page runs no script and fetches nothing, whatever is in it.
_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_MOST_RUNS_IN_FULL = len(style.COLOURS)
_MOST_DIFFERENCES = 100
_MOST_POINTS = 2000
_MOST_REASONS = 20
_MOST_LISTED = 50
_UNITS = {"ms": " (ms)", "output tokens / s": " (tokens / s)"}

_CAPTIONS = {
    "Latency": "Completed sequences only. The lower row stretches the tail; a dot is the slowest.",
    "The first token": "Queueing lasts until a request is first scheduled, and includes loading "
    "its KV from a tier. Prefill lasts from then to its first token.",
    "KV tiers": "Summed over replicas. A transfer counts as it ends.",
    "Throughput, queue and batch size": "Summed over replicas; work in a step is one replica's.",
    "The pool": "Means over each interval. Shared blocks have several references; cached ones have "
    "none, but can be hit. While a replica is idle, they are estimated from its last step.",
    "Request timelines": "Numbers in brackets are a request's further samples.",
    "Headline figures": "Latencies are those of the completed sequences.",
    "Along the sweep": "Means over seeds. With several seeds, bars are 95% confidence intervals.",
}


def report(results: Any, out: str | os.PathLike[str]) -> Path:
    """Write one HTML page that needs no other file, and return its path.

    `results` is a run, a sweep's table or the folder of either; or several, as a list or as a
    dict by name. Several runs are also shown side by side, with what differs in their scenarios.
    """
    path = checked_target(out, Made.REPORT)
    given = sources.named(results)
    sweeps = {name: sources.as_sweep(x) for name, x in given.items() if sources.is_sweep(x)}
    runs = {name: sources.as_run(x) for name, x in given.items() if name not in sweeps}

    sections = [(f"{len(runs)} runs side by side", _comparison(runs))] if len(runs) > 1 else []
    in_full = list(runs.items())[:_MOST_RUNS_IN_FULL]
    sections += [(f"Run: {name}", _run(run)) for name, run in in_full]
    sections += [(f"Sweep: {name}", _sweep(*sweep, given[name])) for name, sweep in sweeps.items()]
    links = [tag("a", heading, href=f"#part-{at}") for at, (heading, _) in enumerate(sections)]
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content=_POLICY),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", shortened(f"{', '.join(given)} - decode-testbed", 100)),
        tag("style", Html(Path(__file__).with_suffix(".css").read_text())),
    )
    body = tag(
        "body",
        tag("h1", "decode-testbed report"),
        tag("nav", *links) if len(links) > 1 else "",
        *(
            tag("section", tag("h2", heading), *parts, id=f"part-{at}")
            for at, (heading, parts) in enumerate(sections)
        ),
    )
    write_file(path, f"<!DOCTYPE html>\n{tag('html', head, body, lang='en')}", Made.REPORT)
    return path


def _run(run: Run) -> Iterator[Html]:
    if description := run.scenario.get("description"):
        yield tag("p", str(description))
    if trace := run.scenario.get("workload", {}).get("trace"):
        yield tag("p", f"Trace: {Path(_abridged(trace['path'])).name}")
    parts = waits(run).filter(["queueing", "prefill"])
    rows = [
        [f"of which {name}", *map(figure, statistics(parts[name].to_numpy()).values())]
        for name in parts
    ]
    yield summary_html(run.summary, rows)
    yield _picture("Latency", figures.latency(run))
    yield _picture("The first token", figures.first_token(run))
    yield _picture("Throughput, queue and batch size", figures.throughput(run))
    yield _picture("The pool", figures.pool(run))
    if run.scenario.get("pool", {}).get("tiers"):
        yield _picture("KV tiers", figures.tiers(run))
    yield _picture("Request timelines", figures.timelines(run))
    yield from _replicas(run)
    yield from _notable_requests(run.requests)
    scenario = preformatted(dump_yaml(_abridged(run.scenario)))
    yield tag("details", tag("summary", "Scenario"), scenario)


def _comparison(runs: Mapping[str, Run]) -> Iterator[Html]:
    yield setups_html({name: setup(run.summary) for name, run in runs.items()})
    yield tag("h3", "What differs in their scenarios")
    each = [settings(run) for run in runs.values()]
    keys = dict.fromkeys(key for one in each for key in one)
    differing = [key for key in keys if not _all_equal([one.get(key) for one in each])]
    rows = [
        [key, *(shortened(str(_abridged(one.get(key, "unset"))), 100) for one in each)]
        for key in differing[:_MOST_DIFFERENCES]
    ]
    yield table(["key", *runs], rows) if rows else tag("p", "Nothing.")
    yield from _left_out(len(differing) - len(rows), "more keys differ")
    summaries = {name: run.summary for name, run in runs.items()}
    names = {key: METRICS[key][0] + _UNITS.get(METRICS[key][1], "") for key in HEADLINE}
    yield tag("h3", "Differences from the first run")
    yield differences_html(summaries, names)
    yield tag("h3", "Summaries")
    yield summaries_html(summaries)
    yield _picture("Headline figures", figures.side_by_side(runs))
    drawn = dict(list(runs.items())[:_MOST_RUNS_IN_FULL])
    yield from _left_out(len(runs) - len(drawn), "runs are in none of the figures below")
    yield _picture("Latency", figures.latency(drawn))
    yield _picture("Throughput, queue and batch size", figures.throughput(drawn))


def _all_equal(values: list[Any]) -> bool:
    first = values[0]
    if any(isinstance(value, pd.DataFrame) for value in values):  # a trace
        return isinstance(first, pd.DataFrame) and all(map(first.equals, values))
    return all(value == first for value in values)


def _sweep(points: pd.DataFrame, varied: list[str], source: sources.Sweep) -> Iterator[Html]:
    if setups := [setup(summary) for summary in sources.sweep_deployments(source)]:
        alike = {key: x for key, x in setups[0].items() if all(s.get(key) == x for s in setups)}
        yield setups_html({"": alike})
    failed = points[points["failed"] > 0]
    counts = f"{points['seeds'].sum():,} runs finished and {points['failed'].sum():,} failed"
    yield tag("p", f"{len(points):,} points over {', '.join(varied) or 'seeds'}: {counts}.")
    yield _picture("Along the sweep", figures.sweep(points))

    def point(row: Mapping[Any, Any]) -> list[str]:
        return [shortened(str(row[key]), 60) for key in varied]

    metrics = [key for key in HEADLINE if key in points]
    header = [*varied, "seeds", *("{} ({})".format(*METRICS[key]) for key in metrics)]
    rows = [
        [*point(row), str(row["seeds"]), *(_estimate(row, key) for key in metrics)]
        for row in points.head(_MOST_POINTS).to_dict("records")
    ]
    yield tag("h3", "Points")
    yield table(header, rows)
    yield from _left_out(len(points) - len(rows), "more points are in sweep.csv")
    if "at_bound" in points and points["at_bound"].any():
        yield tag("p", "* The limits still held at the end of the range that was searched.")
    if len(failed):
        rows = [
            [*point(row), str(row["failed"]), shortened(str(row.get("error")), 500)]
            for row in failed.head(_MOST_LISTED).to_dict("records")
        ]
        yield tag("h3", "Failed runs")
        yield table([*varied, "failed", "first error"], rows)
        yield from _left_out(len(failed) - len(rows), "more points failed")


def _estimate(row: Mapping[Any, Any], key: str) -> str:
    scale = 100.0 if "%" in METRICS[key][1] else 1.0
    shown = estimate(scale * row[key], scale * row.get(f"{key}_ci_high", row[key]), "±")
    at_bound = key in SEARCHED.values() and row.get("at_bound")
    return f"{shown}*" if at_bound else shown


def _replicas(run: Run) -> Iterator[Html]:
    """The sums over time would hide one overloaded replica among idle ones."""
    groups = run.steps.groupby("replica")
    if len(groups) < 2:
        return
    columns = {
        "steps": groups.size(),
        "busy (s)": groups["duration_ms"].sum() / 1e3,
        "tokens computed": groups["batch_tokens"].sum(),
        "tokens sampled": groups["sampled_tokens"].sum(),
        "longest queue": groups["waiting"].max(),
        "peak blocks in use": groups["used_blocks"].max(),
        "preemptions": groups["preemptions"].sum(),
    }
    yield tag("h3", "Replicas")
    rows = pd.DataFrame(columns).itertuples()
    yield table(["replica", *columns], ([figure(cell) for cell in row] for row in rows))


def _notable_requests(requests: pd.DataFrame) -> Iterator[Html]:
    done = requests["outcome"].isin(COMPLETED)
    columns = {
        "arrival_ms": "arrival (ms)",
        "ttft_ms": "TTFT (ms)",
        "e2e_ms": "end to end (ms)",
        "prompt_tokens": "prompt tokens",
        "cached_tokens": "cached",
        "output_tokens": "output tokens",
        "preemptions": "preemptions",
    }
    rows = [
        [shortened(sequence_name(row), 100), *(figure(getattr(row, key)) for key in columns)]
        for row in completed_latencies(requests).nlargest(10, "e2e_ms").itertuples()
    ]
    if rows:
        yield tag("h3", "The slowest completed sequences")
        yield table(["id", *columns.values()], rows)
    if not done.all():
        reasons = requests[~done].groupby(["outcome", "reason"])["id"].agg(["size", "first"])
        reasons = reasons.sort_values("size", ascending=False, kind="stable").reset_index()
        rows = [
            [outcome, shortened(reason, 300), figure(count), shortened(first, 100)]
            for outcome, reason, count, first in reasons.head(_MOST_REASONS).itertuples(False)
        ]
        yield tag("h3", "Sequences that did not complete")
        yield table(["outcome", "reason", "sequences", "the first"], rows)
        yield from _left_out(len(reasons) - len(rows), "more reasons are in requests.parquet")


def _picture(heading: str, picture: Figure) -> Html:
    data = base64.b64encode(style.encode(picture, "svg")).decode()
    image = tag("img", src=f"data:image/svg+xml;base64,{data}", alt=heading)
    return tag("figure", tag("h3", heading), tag("figcaption", _CAPTIONS[heading]), image)


def _left_out(count: int, what: str) -> Iterator[Html]:
    if count:
        yield tag("p", f"{count:,} {what}.")


def _abridged(data: Any) -> Any:
    if isinstance(data, dict):
        return {key: _abridged(value) for key, value in data.items()}
    if isinstance(data, list):
        rest = [f"... and {len(data) - _MOST_LISTED:,} more"] if len(data) > _MOST_LISTED else []
        return [*map(_abridged, data[:_MOST_LISTED]), *rest]
    return f"a table of {len(data):,} rows" if isinstance(data, pd.DataFrame) else data
