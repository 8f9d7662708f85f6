"""Our samplers beside their peers and the memory limit."""

from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from testbed.core.errors import InputError
from testbed.figures import style
from testbed.results.benchmarks import Results, as_table

_OURS = {"cupy": style.BLUE, "numba-cuda": style.SKY, "cpu": style.BLUE}
_PEER_COLOURS = (style.ORANGE, style.RED, style.PINK, style.GREEN, style.GREY, "#8c6d31")
_FILTERS = {
    "k50_p90": "top-k 50, top-p 0.9",
    "k1000": "top-k 1,000",
    "p95": "top-p 0.95",
    "plain": "no filter",
}
_USUAL = {"device": "gpu", "vocab": 128_256, "dtype": "bfloat16", "shape": "zipf"}


def samplers(results: Results, **case: Any) -> Figure:
    """Time from logits to tokens by batch size, from the results of `pytest --benchmark`.

    Keywords choose among the cases, as in `device="cpu"` or `dtype="float32"`. Where there is a
    choice, it falls by default on the GPU, and on Zipf rows of 128,256 bfloat16 logits.
    """
    table, chosen = _choose(as_table(results), case)
    filters = list(table["filter"].unique())
    picture, panels = style.canvas(3.7, 1, len(filters), sharex=True, sharey=True)
    lines = _lines(list(table["subject"].unique()))
    handles = {}
    for panel, name in zip(panels, filters, strict=True):
        for subject, points in table[table["filter"] == name].groupby("subject"):
            points = points.sort_values("rows")
            rows = points["rows"].astype(int)
            (handles[subject],) = panel.loglog(rows, points["value"], **lines[str(subject)])
        style.title(panel, _FILTERS.get(name, style.literal(name)))
        panel.set(xlabel="rows in the batch", xticks=sorted(table["rows"].unique()))
        panel.set_xticks([], minor=True)
        style.plain_ticks(panel.xaxis)
        style.plain_ticks(panel.yaxis)
    panels[0].set_ylabel("µs a call (lower is better)")

    hardware = table["cpu" if chosen.pop("device", None) == "cpu" else "gpu"].iloc[0]
    facts = ", ".join(
        f"{key} {value:,}" if key == "vocab" else str(value) for key, value in chosen.items()
    )
    heading = f"From logits to tokens on {hardware or table['cpu'].iloc[0]}: {facts}"
    picture.suptitle(style.literal(heading, 120), fontsize=11)
    style.legend(picture, [(handles[name], line["label"]) for name, line in lines.items()])
    return picture


def _choose(table: pd.DataFrame, case: dict[str, Any]) -> tuple[pd.DataFrame, dict[str, Any]]:
    table = table[table["benchmark"] == "sampler"].dropna(axis=1, how="all")
    if table.empty or not {"rows", "filter"} <= set(table.columns):
        raise InputError("the results hold no times of the benchmark `sampler`")
    for key, value in case.items():
        if key not in table or not (table[key] == value).any():
            there = table[key].dropna().unique().tolist() if key in table else "none"
            raise InputError(f"no case of the sampler has {key}={value!r}; there are: {there}")
        table = table[table[key] == value]
    chosen = {}
    for key in (key for key in _USUAL if key in table):
        usual = (table[key] == _USUAL[key]).any()
        chosen[key] = _USUAL[key] if usual else table[key].mode().iloc[0]
        table = table[table[key] == chosen[key]]
    if table.duplicated(["subject", "filter", "rows"]).any():
        raise InputError("a case was measured twice; choose one machine, by its file or by gpu=...")
    return table, chosen


def _lines(subjects: list[str]) -> dict[str, dict[str, Any]]:
    lines: dict[str, dict[str, Any]] = {
        name: {"label": f"ours: {name}", "color": colour, "lw": 2.4, "marker": "o", "zorder": 3}
        for name, colour in _OURS.items()
        if name in subjects
    }
    peers = sorted(set(subjects) - {*_OURS, "floor"})
    for at, name in enumerate(peers):
        colour, marker = _PEER_COLOURS[at % len(_PEER_COLOURS)], "s^vDPX*"[at % 7]
        label = style.literal(name)
        lines[name] = {"label": label, "color": colour, "lw": 1, "marker": marker, "ms": 3.5}
    if "floor" in subjects:
        lines["floor"] = {
            "label": "one read of the logits",
            "color": style.INK,
            "lw": 1,
            "ls": "--",
        }
    return lines
