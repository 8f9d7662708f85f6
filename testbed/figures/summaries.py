"""Figures of many runs' summaries: side by side, or along a sweep."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from testbed.core.arguments import nearest
from testbed.core.errors import InputError
from testbed.figures import style
from testbed.results.display import figure
from testbed.results.sources import Runs, Sweep, as_runs, as_sweep
from testbed.results.summary import SEARCHED, STATISTICS, flatten

# A summary's keys, with a title and a unit for each.
METRICS = {
    "max_rate": ("Highest rate", "requests / s"),
    "min_blocks": ("Smallest pool", "blocks"),
    "min_replicas": ("Fewest replicas", "replicas"),
    **{
        f"{key}.{statistic}": (f"{name}, {statistic}", "ms")
        for key, name in {"ttft_ms": "TTFT", "tpot_ms": "TPOT", "e2e_ms": "End to end"}.items()
        for statistic in STATISTICS
    },
    "output_tokens_per_s": ("Throughput", "output tokens / s"),
    "completed_share": ("Completed", "% of sequences"),
    "goodput.share": ("Within the limits", "% of sequences"),
    "cache_hit_share": ("Cache hits", "% of prompt tokens"),
    "preemptions": ("Preemptions", "count"),
    "peak_blocks": ("Peak in use", "blocks"),
}
HEADLINE = (
    *SEARCHED.values(),
    *("ttft_ms.p50", "ttft_ms.p99", "tpot_ms.mean", "e2e_ms.p99"),
    *("output_tokens_per_s", "completed_share", "goodput.share", "cache_hit_share", "preemptions"),
)
_MOST_TICKS = 12


def side_by_side(runs: Runs, *, metrics: Sequence[str] | str | None = None) -> Figure:
    """A bar for each run, in a panel for each of `metrics`: summary keys such as `ttft_ms.p99`."""
    by_name = as_runs(runs)
    table = pd.DataFrame([flatten(run.summary) for run in by_name.values()])
    keys = _metrics(table, metrics)
    picture, panels = _grid(len(keys), 4, 0.9 + 0.24 * len(table), sharey=True)
    rows = np.arange(len(table))
    for panel, key in zip(panels, keys, strict=True):
        heading, unit, values = _describe(key, table[key])
        colours = [style.COLOURS[row % len(style.COLOURS)] for row in rows]
        bars = panel.barh(rows, values.fillna(0), 0.7, color=colours)
        panel.bar_label(bars, [figure(value) for value in values], padding=3, fontsize=8)
        style.title(panel, heading)
        panel.set(xlabel=unit, xticks=[], xlim=(0, 1.5 * values.fillna(0).max() or 1))
        panel.grid(False)
    panels[0].set_yticks(rows, [style.literal(name, 28) for name in by_name])
    panels[0].invert_yaxis()
    return picture


def sweep(
    results: Sweep, *, x: str | None = None, metrics: Sequence[str] | str | None = None
) -> Figure:
    """A sweep's `metrics` along the varied key `x`, with a line for each setting of the others.

    `results` is what `testbed.sweep` returned, or its folder. Bars are 95% confidence intervals.
    """
    table, varied = as_sweep(results)
    if x is None:
        x = max(varied, key=lambda key: (table[key].nunique(), _numeric(table[key])), default=None)
    elif x not in varied:
        raise InputError(f"x: {x!r} was not varied; these were: {', '.join(varied) or 'none'}")
    along = table[x] if x else pd.Series("", table.index)
    places = along if _numeric(along) else pd.Series(along.factorize()[0], table.index)
    others = [key for key in varied if key != x]
    lines = list(table.groupby(others, sort=False)) if others else [((), table)]

    keys = _metrics(table, metrics)
    picture, panels = _grid(len(keys), 3, 2.4)
    entries = {}
    for panel, key in zip(panels, keys, strict=True):
        heading, unit, values = _describe(key, table[key])
        high = _describe(key, table.get(f"{key}_ci_high", table[key]))[2]
        styles = zip(lines, style.line_styles(), strict=False)
        for at, ((setting, points), line) in enumerate(styles):
            rows = places[points.index].sort_values().index
            shift = 0.0
            if not _numeric(along):  # nothing lies between two names
                line, shift = line | {"linestyle": ""}, 0.5 * ((at + 0.5) / len(lines) - 0.5)
            spread = (high - values)[rows].fillna(0).abs()
            options: Any = {
                "marker": "osD"[at % 3],
                "ms": 5,
                "mfc": "none",
                "elinewidth": 0.9,
                **line,
            }
            entries[setting] = panel.errorbar(places[rows] + shift, values[rows], spread, **options)
        style.title(panel, heading)
        panel.set(xlabel=style.literal(x or ""), ylabel=unit)
        _mark_values(panel, along, places, table["seeds"] > 0)
        style.logarithmic_if_wide(panel, "y", values.min() if unit == "ms" else 0, values.max())
        if panel.get_yscale() == "linear":
            top = min(np.fmax(values, high).fillna(0).max() or 1, 100 if "%" in unit else math.inf)
            panel.set_ylim(-0.04 * top, 1.08 * top)
        if values.isna().all():
            style.nothing(panel, "no point has it")

    if len(lines) > style.DISTINCT_LINES:
        hint = f"{len(lines)} lines are too many to name: draw some rows of the table instead"
        picture.supxlabel(hint, fontsize=9)
    elif others:
        labels = [", ".join(style.literal(value, 30) for value in setting) for setting in entries]
        heading = style.literal(", ".join(others), 120)
        style.legend(picture, list(zip(entries.values(), labels, strict=True)), heading)
    return picture


def _metrics(table: pd.DataFrame, asked: Sequence[str] | str | None) -> list[str]:
    if asked is None:
        # Where every run failed, a sweep has no figures at all.
        return [key for key in HEADLINE if key in table] or ["failed"]
    keys = [asked] if isinstance(asked, str) else list(asked)
    known = [key for key in table if _numeric(table[key]) or table[key].isna().all()]
    for key in keys or [""]:
        if key not in known:
            raise InputError(f"metrics: {key!r} is no number of the summary{nearest(key, known)}")
    return keys


def _describe(key: str, values: pd.Series) -> tuple[str, str, pd.Series]:
    heading, unit = METRICS.get(key, (style.literal(key), ""))
    return heading, unit, values.astype(float) * (100 if "%" in unit else 1)


def _grid(count: int, most_columns: int, row_height: float, **options: Any) -> tuple[Figure, Any]:
    rows = math.ceil(count / most_columns)
    height = rows * row_height if rows > 1 else 1.3 * row_height
    picture, panels = style.canvas(height, rows, math.ceil(count / rows), **options)
    for spare in panels[count:]:
        spare.remove()
    return picture, panels[:count]


def _numeric(values: pd.Series) -> bool:
    return values.dtype.kind in "iuf"


def _mark_values(panel: Axes, along: pd.Series, places: pd.Series, finished: pd.Series) -> None:
    if _numeric(along):
        panel.locator_params("x", nbins=4, integer=along.dtype.kind != "f")
        style.logarithmic_if_wide(panel, "x", along[finished].min(), along[finished].max())
        return
    stride = math.ceil(along.nunique() / _MOST_TICKS)
    labels = [style.literal(value, 24) for value in along.unique()[::stride]]
    crowded = len(labels) * max(map(len, labels)) > 32
    slant: Any = {"rotation": 30, "ha": "right"} if crowded else {}
    panel.set_xticks(places.unique()[::stride], labels, **slant)
    panel.set_xlim(-0.5, places.max() + 0.5)
