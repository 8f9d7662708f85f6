"""The engine and the pool over simulated time."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from testbed.core.errors import InputError
from testbed.figures import style
from testbed.figures.intervals import Floats, Intervals, duration_ms
from testbed.results.run import Run
from testbed.results.sources import OneRun, Runs, as_run, as_runs

_ACTIVITY = {
    "Throughput": "sampled tokens / s",
    "Queue": "waiting requests",
    "Batch size": "running sequences",
    "Work in a step": "tokens",
}


def throughput(runs: Runs, *, replica: int | None = None) -> Figure:
    """Throughput, queue and batch size over time, of one run or several.

    Replicas are added up, unless `replica` names one.
    """
    by_name = as_runs(runs)
    end_ms = max(map(duration_ms, by_name.values()))
    picture, panels = style.canvas(6.6, len(_ACTIVITY), sharex=True)
    entries = []
    for (name, run), line in zip(by_name.items(), style.line_styles(), strict=False):
        intervals = _intervals(run, replica, end_ms)
        edges = intervals.edges / style.time_unit(end_ms)[0]
        steps = intervals.steps
        series: list[tuple[Floats, Floats | None]] = [
            (intervals.per_second(steps["sampled_tokens"]), None),
            intervals.level(steps["waiting"]),
            intervals.level(steps["running"]),
            intervals.per_step(steps["batch_tokens"]),
        ]
        for panel, (mean, peak) in zip(panels, series, strict=True):
            drawn = panel.stairs(mean, edges, baseline=None, linewidth=1.2, zorder=3, **line)
            if peak is not None and len(by_name) == 1:
                band = panel.stairs(peak, edges, fill=True, color=style.SKY, alpha=0.35)
        if len(by_name) == 1:
            entries = [(drawn, "mean of an interval"), (band, "peak of an interval")]
        else:
            entries.append((drawn, style.literal(name)))
    for panel, (heading, unit) in zip(panels, _ACTIVITY.items(), strict=True):
        _label(panel, heading, unit)
    _label_time(panels[-1], intervals)
    style.legend(picture, entries)
    return picture


def pool(run: OneRun, *, replica: int | None = None) -> Figure:
    """The pool over time as used, shared, cached and free blocks, with preemptions.

    Replicas are added up, unless `replica` names one.
    """
    run = as_run(run)
    intervals = _intervals(run, replica, duration_ms(run))
    steps = intervals.steps
    edges = intervals.edges / style.time_unit(intervals.edges[-1])[0]
    used, peak = intervals.level(steps["used_blocks"])
    shared, _ = intervals.level(steps["shared_blocks"])
    caches = run.scenario.get("pool", {}).get("prefix_cache", True)
    cached, _ = intervals.level(
        steps["cached_blocks"], _cached_when_idle(steps) if caches else None
    )
    size = steps.loc[intervals.opens, ["used_blocks", "cached_blocks", "free_blocks"]].sum().sum()

    layers: dict[str, tuple[Any, str]] = {
        "free": (np.full(len(used), size), style.PALE),
        "cached": (used + cached, "#9fd8c4"),
        "used, not shared": (used, style.BLUE),
        "shared": (shared, style.ORANGE),
    }
    heights = [5, 4, 2] if 0 < peak.max() < size / 2 else [6, 2]  # a roomy pool needs a close-up
    picture, panels = style.canvas(
        0.55 * sum(heights), len(heights), sharex=True, height_ratios=heights
    )
    whole, in_use, preempted = panels[0], panels[-2], panels[-1]
    entries = []
    for at, (name, (top, colour)) in enumerate(layers.items()):
        for panel in panels[:-1] if at >= 2 else panels[:1]:
            area = panel.stairs(top, edges, fill=True, color=colour)
        entries.append((area, name))
    outline = in_use.stairs(peak, edges, baseline=None, color=style.INK, linewidth=0.8)
    preemptions = intervals.total(steps["preemptions"])
    preempted.stairs(preemptions, edges, fill=True, color=style.RED)
    if not preemptions.any():
        style.nothing(preempted, "none")

    _label(in_use, "Blocks in use, enlarged", "blocks")
    replicas = intervals.opens.sum()
    heading = f"The pool: {size:,.0f} blocks" + (f" on {replicas} replicas" if replicas > 1 else "")
    _label(whole, heading if size else "The pool: no step ran", "blocks")
    whole.set_ylim(0, max(size, 1))
    _label(preempted, "Preemptions", "in an interval")
    _label_time(preempted, intervals)
    style.legend(picture, [*entries[::-1], (outline, "peak in use")])
    return picture


def tiers(run: OneRun) -> Figure:
    """Each KV tier over time: the blocks that it holds, and those stored to it and loaded from it.

    Replicas are added up.
    """
    run = as_run(run)
    sections = run.scenario.get("pool", {}).get("tiers")
    if not sections:
        raise InputError("the run has no pool.tiers")
    intervals = _intervals(run, None, duration_ms(run))
    edges = intervals.edges / style.time_unit(intervals.edges[-1])[0]
    picture, panels = style.canvas(0.5 + 2.1 * len(sections), len(sections), 2, sharex=True)
    entries = {}
    for section, held, moved in zip(sections, panels[::2], panels[1::2], strict=True):
        transfers = run.transfers
        own = None if transfers is None else transfers[transfers["tier"] == section["name"]]
        name = style.literal(section["name"])
        size = section["num_blocks"] * run.scenario["replicas"]["count"]
        if own is None or own.empty:
            style.nothing(held, "nothing was stored")
            style.nothing(moved, "no transfers")
        else:
            new = np.histogram(own["end_ms"], intervals.edges, weights=own["new_blocks"])[0]
            entries["held"] = held.stairs(new.cumsum(), edges, fill=True, color="#9fd8c4")
            kinds = {
                "stored": (own["ok"] & (own["direction"] == "store"), style.BLUE),
                "loaded": (own["ok"] & (own["direction"] == "load"), style.ORANGE),
                "failed": (~own["ok"], style.RED),
            }
            for label, (rows, colour) in kinds.items():
                if rows.any():
                    ends, counts = own["end_ms"][rows], own["blocks"][rows]
                    blocks = np.histogram(ends, intervals.edges, weights=counts)[0]
                    rate = blocks * 1e3 / intervals.width_ms
                    entries[label] = moved.stairs(rate, edges, baseline=None, color=colour)
        _label(held, f"{name}: held, of {size:,} blocks", "blocks")
        _label(moved, f"{name}: transfers", "blocks / s")
    for panel in panels[-2:]:
        _label_time(panel, intervals)
    style.legend(picture, [(drawn, label) for label, drawn in entries.items()])
    return picture


def _cached_when_idle(steps: pd.DataFrame) -> pd.Series:
    """Only steps are recorded. After one, sequences leave all but their last blocks cached."""
    return steps["cached_blocks"] + (steps["used_blocks"] - steps["running"]).clip(lower=0)


def _intervals(run: Run, replica: int | None, end_ms: float) -> Intervals:
    steps = run.steps
    if replica is not None:
        steps = steps[steps["replica"] == replica]
        if steps.empty:
            known = sorted(run.steps["replica"].unique().tolist())
            raise InputError(f"replica {replica!r} ran no step; those that did are {known}")
    return Intervals(steps, end_ms)


def _label(panel: Axes, heading: str, unit: str) -> None:
    style.title(panel, heading)
    panel.set_ylabel(unit)
    panel.set_ylim(0, max(panel.get_ylim()[1], 1))
    style.whole_ticks(panel.yaxis)


def _label_time(panel: Axes, intervals: Intervals) -> None:
    scale, unit = style.time_unit(intervals.edges[-1])
    width = intervals.width_ms
    each = f"{width:.3g} ms" if width < 1e3 else f"{width / 1e3:,.1f} s"
    panel.set_xlabel(f"simulated time ({unit}), in intervals of {each}")
    panel.set_xlim(0, intervals.edges[-1] / scale)
