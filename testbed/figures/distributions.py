"""How latencies are distributed."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from testbed.figures import style
from testbed.figures.intervals import Floats
from testbed.results.run import Run
from testbed.results.sources import Runs, as_runs
from testbed.results.summary import completed_latencies

_POINTS = 300


def latency(runs: Runs) -> Figure:
    """TTFT, TPOT and end-to-end time of the completed sequences: the whole, and the tail."""
    by_name = as_runs(runs)
    picture, panels = style.canvas(5.2, 2, 3, sharex="col", sharey="row")
    lines = [line for _, line in zip(by_name, style.line_styles(), strict=False)]
    times = [_sorted_latencies(run) for run in by_name.values()]
    limit_entry: list[tuple[Any, str]] = []
    for at, (key, heading) in enumerate(style.LATENCY_TITLES.items()):
        whole, tail = panels[at], panels[at + 3]
        for each, line in zip(times, lines, strict=True):
            _draw(whole, tail, each[key], line)
        style.title(whole, heading)
        whole.tick_params(labelbottom=True)
        values = np.concatenate([each[key] for each in times])
        if not len(values):
            style.nothing(whole, "no completed sequence has it")
            continue
        limits = {style.goodput_limits(run).get(key) for run in by_name.values()}
        for limit in filter(None, limits):
            whole.axvline(limit, **style.LIMIT)
            limit_entry = [(tail.axvline(limit, **style.LIMIT), "goodput limit")]
            values = np.append(values, limit)
        tail.locator_params("x", nbins=4)
        style.logarithmic_if_wide(tail, "x", values.min(), values.max())
        if tail.get_xscale() == "linear":
            tail.set_xlim(0, 1.05 * values.max() or 1)
        for panel in (whole, tail):
            panel.set_xlabel("ms" if tail.get_xscale() == "linear" else "ms, log scale")

    panels[0].set(ylabel="sequences within this time", ylim=(0, 1.02))
    panels[0].yaxis.set_major_formatter("{x:.0%}")
    nines = max(2, len(str(max(len(each["e2e_ms"]) for each in times) - 1)))
    marks = [0.5, *(10.0**-power for power in range(1, nines + 1))]
    panels[3].set(ylabel="the tail, by percentile", yscale="log", ylim=(1, marks[-1] * 0.7))
    panels[3].set_yticks(marks, [f"p{100 - 100 * share:.10g}" for share in marks])
    panels[3].set_yticks([], minor=True)

    entries = []
    for (name, run), each, line in zip(by_name.items(), times, lines, strict=True):
        counts = f"{len(each['e2e_ms']):,} of {len(run.requests):,} sequences completed"
        label = f"{style.literal(name)}: {counts}" if len(by_name) > 1 else counts
        entries.append((Line2D([], [], **line), label))
    style.legend(picture, [*entries, *limit_entry])
    return picture


def _sorted_latencies(run: Run) -> dict[str, Floats]:
    done = completed_latencies(run.requests)
    return {key: np.sort(done[key].dropna()) for key in style.LATENCY_TITLES}


def _draw(whole: Axes, tail: Axes, values: Floats, line: dict[str, Any]) -> None:
    """A few hundred ranks are enough, if they come closer together toward the slowest."""
    if not (count := len(values)):
        return
    evenly = np.linspace(0, count - 1, _POINTS)
    toward_the_tail = count - np.geomspace(1, count, _POINTS)
    ranks = np.unique(np.append(evenly, toward_the_tail).round()).astype(int)
    shown = values[ranks]
    whole.step([shown[0], *shown], [0, *(ranks + 1) / count], where="post", **line)
    tail.step(shown, 1 - ranks / count, where="pre", marker="o", markevery=[-1], ms=3, **line)
