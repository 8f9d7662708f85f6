"""Our samplers beside their peers and the memory limit."""

from typing import Any

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from testbed.core.errors import InputError
from testbed.figures import style
from testbed.results.benchmarks import Results, as_table
from testbed.results.display import figure

_OURS = {"cupy": style.BLUE, "numba-cuda": style.SKY, "cpu": style.BLUE}
_PEER_COLOURS = (style.ORANGE, style.RED, style.PINK, "#8c6d31", style.GREEN, style.GREY)
_FILTERS = {
    "k50_p90": "top-k 50, top-p 0.9",
    "k1000": "top-k 1,000",
    "p95": "top-p 0.95",
    "plain": "no filter",
}
STEP_CASES = {
    "greedy": "greedy",
    "plain": "no filter",
    "k50_p90": "k=50, p=0.9",
    "p95": "p=0.95",
    "logprob": "no filter, with a logprob",
    "top20": "k, p and 20 logprobs",
    "penalties": "k, p and penalties",
    "mask": "k, p and a bitmask",
    "everything": "p, mask, penalties, logprobs",
    "draft_tokens": "k, p and 4 drafts",
    "draft_logits": "k, p and 4 drafts with logits",
    "draft_logits_plain": "4 drafts with logits",
}
_BENCHMARKS = ("sampler", "sampler.grid", "sampler.step", "sampler.variants")
_COLUMNS = 4
_USUAL = {"device": "gpu", "vocab": 128_256, "dtype": "bfloat16", "shape": "zipf"}

Looks = dict[str, dict[str, Any]]


def samplers(results: Results, **case: Any) -> Figure:
    """Time from logits to tokens, from the results of `pytest --benchmark` or their file.

    Keywords choose among the cases, as in `device="cpu"` or `benchmark="sampler.step"`. Where there
    is a choice, it falls on bare calls, on the GPU, and on Zipf rows of 128,256 bfloat16 logits.
    """
    table = _choose(as_table(results), case)
    present = list(table["filter"].unique())
    is_step = table["benchmark"].iloc[0] in _BENCHMARKS[2:]
    titles = STEP_CASES if is_step else _FILTERS
    filters = [name for name in titles if name in present] or present
    looks = _looks(set(table["subject"]))
    one_size, lines = table["rows"].nunique() == 1, -(-len(filters) // _COLUMNS)
    height = 1.2 + lines * (0.2 + 0.3 * len(looks) if one_size else 2.4 if lines == 1 else 1.9)
    columns = min(len(filters), _COLUMNS)
    picture, panels = style.canvas(height, lines, columns, sharex=True, sharey=True)
    for panel, name in zip(panels, filters, strict=False):
        (_dots if one_size else _curves)(panel, table[table["filter"] == name], looks)
        style.title(panel, titles.get(name, style.literal(name)))
        panel.label_outer()
    for panel in panels[len(filters) :]:
        panel.set_visible(False)
    if is_step and not one_size and table["value"].max() > 100:
        panels[0].set_ylim(bottom=1)  # no launch is quicker
    if not one_size:
        for panel in panels[::columns]:
            panel.set_ylabel("µs a call, log scale")
        style.legend(picture, [(Line2D([], [], **look), look["label"]) for look in looks.values()])

    first = table.iloc[0]
    hardware = first["cpu"] if first["device"] == "cpu" else first["gpu"]
    rows = f"{first['rows']:,} " if one_size else ""
    inputs = f"{rows}{first['shape']} rows of {first['vocab']:,} {first['dtype']} logits"
    what = "An engine step's sampling:" if is_step else "Sampling"
    picture.suptitle(style.literal(f"{what} {inputs} on {hardware}", 120), fontsize=11)
    return picture


def _choose(table: pd.DataFrame, case: dict[str, Any]) -> pd.DataFrame:
    table = table[table["benchmark"].isin(_BENCHMARKS)].dropna(axis=1, how="all")
    if not {"rows", "filter", *_USUAL} <= set(table.columns):
        raise InputError("the results hold no times of the benchmark `sampler`")
    for key, value in case.items():
        if key not in table or not (table[key] == value).any():
            there = table[key].dropna().unique().tolist() if key in table else "none"
            raise InputError(f"no case of the sampler has {key}={value!r}; there are: {there}")
        table = table[table[key] == value]
    first = min(table["benchmark"].unique(), key=_BENCHMARKS.index)
    table = table[table["benchmark"] == first]
    for key, usual in _USUAL.items():
        there = (table[key] == usual).any()
        table = table[table[key] == (usual if there else table[key].mode().iloc[0])]
    if table.duplicated(["subject", "filter", "rows"]).any():
        raise InputError("a case was measured twice; choose one machine, by its file or by gpu=...")
    return table


def _looks(subjects: set[str]) -> Looks:
    looks: Looks = {
        name: {"label": f"ours: {name}", "color": colour, "lw": 2.4, "marker": "o", "zorder": 3}
        for name, colour in _OURS.items()
        if name in subjects
    }
    if {"cupy", "numba-cuda"} <= subjects:  # else one would hide the other
        looks["numba-cuda"] |= {"lw": 1, "ms": 3}
    for at, name in enumerate(sorted(subjects - {*_OURS, "floor"})):
        colour, marker = _PEER_COLOURS[at % len(_PEER_COLOURS)], "s^vDPX*"[at % 7]
        label = style.literal(name)
        looks[name] = {"label": label, "color": colour, "lw": 1, "marker": marker, "ms": 4}
    if "floor" in subjects:
        looks["floor"] = {"label": "one read of the logits", "color": style.INK, "ls": ":"}
    return looks


def _curves(panel: Axes, table: pd.DataFrame, looks: Looks) -> None:
    for subject, points in table.sort_values("rows").groupby("subject"):
        panel.loglog(points["rows"].astype(int), points["value"], **looks[str(subject)])
    panel.set(xlabel="rows in the batch", xticks=sorted(table["rows"].unique()))
    panel.set_xticks([], minor=True)
    style.plain_ticks(panel.xaxis)
    style.plain_ticks(panel.yaxis)


def _dots(panel: Axes, table: pd.DataFrame, looks: Looks) -> None:
    scale, unit = (1e3, "ms") if table["device"].iloc[0] == "cpu" else (1, "µs")
    for subject, microseconds in zip(table["subject"], table["value"], strict=True):
        row, time = list(looks).index(subject), microseconds / scale
        panel.semilogx(time, row, "o", color=looks[subject]["color"])
        place: Any = {"xytext": (0, 5), "textcoords": "offset points", "ha": "center"}
        panel.annotate(figure(time), (time, row), fontsize=8, **place)
    panel.set_yticks(range(len(looks)), [look["label"] for look in looks.values()])
    panel.set(xlabel=f"{unit} a call, log scale", xmargin=0.25, ylim=(len(looks) - 0.6, -0.8))
    panel.locator_params("x", numticks=4)
    style.plain_ticks(panel.xaxis)
