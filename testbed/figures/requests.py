"""What happened to single requests."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from testbed.core.errors import InputError
from testbed.figures import style
from testbed.results.display import sequence_name
from testbed.results.sources import OneRun, as_run
from testbed.results.summary import COMPLETED

_ROWS = 40
_MOST_ROWS = 400

Entries = list[tuple[Artist, str]]


def timelines(
    run: OneRun, *, ids: Iterable[str] | str | None = None, start_ms: float | None = None
) -> Figure:
    """A bar for each sequence, from its arrival through its first token to its end.

    It shows the requests in `ids`, or the first 40 sequences from `start_ms` on, or else the 40
    around the longest wait for a first token. If that is not all, a panel above has every one.
    """
    requests = as_run(run).requests
    chosen, which = _choose(requests, ids, start_ms)
    height = 1.2 + 0.16 * max(len(chosen), 3)
    if len(chosen) == len(requests):
        picture, (bars,) = style.canvas(height)
        entries = _bars(bars, chosen)
        which = "Every sequence"
    else:
        picture, (overview, bars) = style.canvas(height + 2.8, 2, height_ratios=[2.6, height])
        entries = _bars(bars, chosen)
        entries += _overview(overview, requests, chosen)
    style.title(bars, which)
    if not requests["outcome"].isin(COMPLETED).all():
        entries.append((Line2D([], [], color=style.INK, marker="x", ls=""), "did not complete"))
    style.legend(picture, entries)
    return picture


def _choose(
    requests: pd.DataFrame, ids: Iterable[str] | str | None, start_ms: float | None
) -> tuple[pd.DataFrame, str]:
    if ids is not None and start_ms is not None:
        raise InputError("give either `ids` or `start_ms`, not both")
    if ids is not None:
        wanted = {ids} if isinstance(ids, str) else set(map(str, ids))
        chosen = requests[requests["id"].isin(wanted)]
        if unknown := wanted - set(chosen["id"]):
            raise InputError(f"ids: the run has no request {min(unknown)!r}")
        if not 0 < len(chosen) <= _MOST_ROWS:
            raise InputError(
                f"ids: {len(chosen):,} sequences, but a figure holds 1 to {_MOST_ROWS}"
            )
        return chosen, "The requests that were asked for"
    if start_ms is not None:
        chosen = requests[requests["arrival_ms"] >= start_ms].head(_ROWS)
        if chosen.empty:
            raise InputError(f"start_ms: no request arrives at {start_ms} ms or later")
        return chosen, f"The first {len(chosen)} sequences from {start_ms:,.10g} ms on"
    waits = requests["first_token_ms"].fillna(requests["finish_ms"]) - requests["arrival_ms"]
    longest = int(waits.argmax()) if len(waits) else 0
    first = max(min(longest - _ROWS // 2, len(requests) - _ROWS), 0)
    which = f"The {_ROWS} sequences around the longest wait for a first token"
    return requests.iloc[first : first + _ROWS], which


def _bars(panel: Axes, chosen: pd.DataFrame) -> Entries:
    times = chosen[["arrival_ms", "first_token_ms", "finish_ms"]].to_numpy()
    scale, unit = style.time_unit(min(np.nanmax(times, initial=0), 6e4))
    arrival, first_token, finish = times.T / scale
    first_token = np.where(np.isnan(first_token), finish, first_token)
    rows = np.arange(len(chosen))
    recorded = chosen["admitted_ms"].notna().any()
    first = "prefill, until the first token" if recorded else "until the first token"
    phases = {
        first: (arrival, first_token, style.ORANGE),
        "until the end": (first_token, finish, style.BLUE),
    }
    for start, end, colour in phases.values():
        panel.hlines(rows, start, end, colour, linewidth=7)
    if recorded:  # drawn over the start of the wait
        admitted = np.fmin(chosen["admitted_ms"].to_numpy() / scale, first_token)
        panel.barh(rows, admitted - arrival, 0.75, arrival, color=style.PINK, zorder=3)
        panel.use_sticky_edges = False
        phases = {"queueing": (arrival, admitted, style.PINK)} | phases
    failed = ~chosen["outcome"].isin(COMPLETED).to_numpy()
    panel.plot(finish[failed], rows[failed], "x", color=style.INK, markeredgewidth=1.6)

    names = [style.literal(sequence_name(row), 28) for row in chosen.itertuples()]
    panel.set_yticks(rows, names, fontsize=8)
    panel.set(ylim=(max(len(rows), 1) - 0.3, -0.7), xlabel=f"simulated time ({unit})")
    panel.grid(False, axis="y")
    for at, row in enumerate(chosen.itertuples()):
        remarks = [str(row.outcome)] if failed[at] else []
        remarks += [f"preempted {row.preemptions}x"] if row.preemptions else []
        if remarks:
            place: Any = {"xytext": (6, 0), "textcoords": "offset points", "va": "center"}
            panel.annotate(", ".join(remarks), (finish[at], at), fontsize=7.5, **place)
    return [(Patch(color=colour), name) for name, (*_, colour) in phases.items()]


def _overview(panel: Axes, requests: pd.DataFrame, chosen: pd.DataFrame) -> Entries:
    scale, unit = style.time_unit(requests["arrival_ms"].max())
    arrival = requests["arrival_ms"] / scale
    first_token, finish = (
        requests[name] - requests["arrival_ms"] for name in ("first_token_ms", "finish_ms")
    )
    done = requests["outcome"].isin(COMPLETED)
    size = float(np.clip(120 / len(requests) ** 0.5, 1, 4))
    dots: Any = {"linestyle": "", "markeredgewidth": 0, "alpha": 0.6, "rasterized": True}
    panel.plot(arrival[done], finish[done], "o", color=style.BLUE, markersize=size, **dots)
    panel.plot(arrival, first_token, "o", color=style.ORANGE, markersize=size, **dots)
    cross = float(np.clip(120 / max((~done).sum(), 1) ** 0.5, 1, 5))
    dots["markeredgewidth"] = cross / 4
    panel.plot(arrival[~done], finish[~done], "x", color=style.INK, markersize=cross, **dots)

    waits = np.append(first_token.dropna(), finish)
    positive = waits[waits > 0]
    if len(positive):
        # A logarithmic axis has no place for what ended as it arrived, so the low end is linear.
        if len(positive) < len(waits):
            panel.set_yscale("symlog", linthresh=10 ** np.floor(np.log10(positive.min())))
            style.plain_ticks(panel.yaxis)
        else:
            style.logarithmic_if_wide(panel, "y", positive.min(), positive.max())
    else:
        panel.set_ylim(-0.05, 1)
    style.title(panel, f"All {len(requests):,} sequences: first token and end")
    panel.set(xlabel=f"arrival ({unit})", ylabel="ms after arrival")
    for at in chosen["arrival_ms"].agg(["min", "max"]):
        mark = panel.axvline(at / scale, color=style.GREEN, linewidth=1.2, linestyle="--")
    return [(mark, "the stretch drawn as bars")]
