"""Where the time to the first token goes."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from testbed.figures import style
from testbed.results.run import Run
from testbed.results.sources import OneRun, as_run
from testbed.results.summary import completed_latencies

_BANDS = {"fastest half": 0.5, "p50 to p90": 0.9, "p90 to p99": 0.99, "slowest 1%": 1.0}


def waits(run: Run) -> pd.DataFrame:
    """By completed sequence. Runs from before `admitted_ms` have no `queueing` and `prefill`."""
    done = completed_latencies(run.requests).dropna(subset="ttft_ms")
    table = done[["prompt_tokens"]].assign(ttft=done["ttft_ms"])
    if done["admitted_ms"].notna().any():
        table["queueing"] = np.fmin(done["admitted_ms"] - done["arrival_ms"], table["ttft"])
        table["prefill"] = table["ttft"] - table["queueing"]
    return table


def first_token(run: OneRun) -> Figure:
    """TTFT against prompt length, and how it divides into queueing and prefill."""
    run = as_run(run)
    table = waits(run)
    picture, (dots, bars) = style.canvas(3.4, 1, 2, width_ratios=[3, 2])
    style.title(dots, "TTFT against prompt length")
    style.title(bars, "Mean queueing and prefill, by TTFT")
    if table.empty:
        for panel in (dots, bars):
            style.nothing(panel, "no sequence completed")
        return picture

    size = float(np.clip(120 / len(table) ** 0.5, 1.5, 5))
    marks: Any = {"linestyle": "", "marker": "o", "markeredgewidth": 0}
    entries: list[Any] = []
    for column, name, colour in (
        ("ttft", "TTFT", style.BLUE),
        ("prefill", "prefill", style.ORANGE),
    ):
        if column in table:
            points = table["prompt_tokens"], table[column]
            dots.plot(*points, color=colour, markersize=size, alpha=0.55, rasterized=True, **marks)
            entries.append((Line2D([], [], color=colour, **marks), name))
    dots.set(xlabel="prompt tokens", ylabel="ms")
    style.logarithmic_if_wide(dots, "x", *table["prompt_tokens"].agg(["min", "max"]))
    style.logarithmic_if_wide(dots, "y", table.iloc[:, -1].min(), table["ttft"].max())
    if (limit := style.goodput_limits(run).get("ttft_ms")) is not None:
        entries.append((dots.axhline(limit, **style.LIMIT), "goodput limit"))
    if dots.get_yscale() == "linear":
        dots.set_ylim(0, 1.08 * max(table["ttft"].max(), limit or 0) or 1)
    if "queueing" in table:
        entries.insert(2, (_bands(bars, table), "queueing"))
    else:
        style.nothing(bars, "this run did not record admissions")
    style.legend(picture, entries)
    return picture


def _bands(panel: Axes, table: pd.DataFrame) -> Any:
    ranks = (table["ttft"].rank(method="first") - 0.5) / len(table)
    means = table.groupby(pd.cut(ranks, [0, *_BANDS.values()], labels=list(_BANDS)), observed=True)
    queueing, prefill = (means[name].mean() for name in ("queueing", "prefill"))
    names = list(queueing.index)
    drawn = panel.barh(names, queueing, 0.6, color=style.PINK)
    panel.barh(names, prefill, 0.6, left=queueing, color=style.ORANGE)
    panel.set_yticks(range(len(names)), names)
    panel.set(xlabel="ms", ylim=(len(_BANDS) - 0.4, -0.6))
    panel.locator_params("x", nbins=4)
    panel.grid(False, axis="y")
    return drawn[0]
