"""What all figures share: the canvas, colours, ticks and labels."""

import io
import itertools
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import matplotlib
from matplotlib import ticker
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure

from testbed.results.display import printable, shortened
from testbed.results.run import Run

WIDTH = 10.5  # inches

# Okabe and Ito's colours, which stay apart under colour blindness.
BLUE, ORANGE, GREEN, RED = "#0072b2", "#e69f00", "#009e73", "#d55e00"
PINK, SKY, INK, GREY, PALE = "#cc79a7", "#56b4e9", "#222222", "#888888", "#ececec"
COLOURS = (BLUE, ORANGE, GREEN, RED, PINK, SKY, INK, GREY)
_DASHES = ("-", "--", ":")
DISTINCT_LINES = len(COLOURS) * len(_DASHES)

LIMIT: dict[str, Any] = {"color": INK, "linewidth": 1.2, "linestyle": (0, (4, 2))}

LATENCY_TITLES = {
    "ttft_ms": "First token (TTFT)",
    "tpot_ms": "Each later token (TPOT)",
    "e2e_ms": "End to end",
}


class Picture(Figure):
    """Jupyter shows a plain `Figure` only once pyplot has been set up."""

    def _repr_png_(self) -> bytes:
        return encode(self, "png")


def encode(picture: Figure, kind: str) -> bytes:
    """The same figure gives the same bytes."""
    file = io.BytesIO()
    settings: Any = {"svg.fonttype": "none", "svg.hashsalt": "testbed"}
    with matplotlib.rc_context(settings), warnings.catch_warnings():
        if kind == "svg":  # the browser draws the text, with fonts of its own
            warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not")
        dpi = 150 if kind == "svg" else 100
        picture.savefig(file, format=kind, dpi=dpi, metadata={"Date": None})
    return file.getvalue()


def canvas(height: float, rows: int = 1, columns: int = 1, **options: Any) -> tuple[Figure, Any]:
    """A figure and its panels, as a flat array."""
    picture = Picture(figsize=(WIDTH, height), layout="constrained")
    panels = picture.subplots(rows, columns, squeeze=False, **options).ravel()
    for panel in panels:
        panel.spines[["top", "right"]].set_visible(False)
        panel.grid(color=GREY, alpha=0.2, linewidth=0.6)
        panel.set_axisbelow(True)
        panel.tick_params(labelsize=9)
        for axis in (panel.xaxis, panel.yaxis):
            plain_ticks(axis)
            axis.label.set_fontsize(9)
    return picture, panels


def line_styles() -> Iterator[dict[str, Any]]:
    """Neighbours differ in their dashes too, so that a line shows under an equal one."""
    pairs = zip(itertools.cycle(COLOURS), itertools.cycle(_DASHES))
    return ({"color": colour, "linestyle": dashes} for colour, dashes in pairs)


def literal(text: object, most: int = 40) -> str:
    """Users' text for a label: matplotlib would read what stands between dollars as a formula."""
    return shortened(printable(str(text)), most).replace("$", r"\$")


def title(panel: Axes, text: str) -> None:
    panel.set_title(text, loc="left", fontsize=10, fontweight="bold")


def legend(picture: Figure, entries: Sequence[tuple[Artist, str]], heading: str = "") -> None:
    """Below the panels, where it hides nothing. The figure grows by the room that it takes."""
    if not 0 < len(entries) <= DISTINCT_LINES:
        return
    handles, labels = zip(*entries, strict=True)
    widths = [len(label) + 8 for label in labels]  # in characters, with the sample and the gap
    columns = len(labels) if sum(widths) <= 135 else max(1, 125 // max(widths))
    rows = -(-len(labels) // columns) + bool(heading)
    picture.set_figheight(picture.get_figheight() + 0.22 * rows)
    options: Any = {"fontsize": 9, "title_fontsize": 9, "title": heading or None, "frameon": False}
    box = picture.legend(
        handles, ["x"] * len(labels), loc="outside lower center", ncols=columns, **options
    )
    for text, label in zip(box.get_texts(), labels, strict=True):
        text.set_text(label)  # given at once, a label that starts with "_" may be dropped


def goodput_limits(run: Run) -> dict[str, float]:
    return dict(run.summary.get("goodput", {}).get("limits", {}))


def nothing(panel: Axes, why: str) -> None:
    panel.text(0.5, 0.5, why, ha="center", va="center", color=GREY, transform=panel.transAxes)
    panel.tick_params(left=False, labelleft=False)


def logarithmic_if_wide(panel: Axes, which: str, low: float, high: float) -> None:
    if 0 < 20 * low < high:
        panel.set(**{f"{which}scale": "log"})
        axis = getattr(panel, f"{which}axis")
        axis.set_major_locator(
            ticker.LogLocator(subs=(1,) if high > 300 * low else (1, 3), numticks=7)
        )
        plain_ticks(axis)


def plain_ticks(axis: Axis) -> None:
    """Numbers in full, with thousands marks, and never as an offset or a power."""
    axis.set_major_formatter(ticker.FuncFormatter(_tick))
    axis.set_minor_formatter(ticker.NullFormatter())


def whole_ticks(axis: Axis) -> None:
    axis.set_major_locator(ticker.MaxNLocator(4, integer=True, steps=[1, 2, 5, 10]))


def time_unit(span_ms: float) -> tuple[float, str]:
    """Milliseconds in the unit that suits a time span, and the unit's name."""
    if span_ms < 5e3:
        return 1.0, "ms"
    return (1e3, "s") if span_ms < 9e5 else (6e4, "min")


def _tick(value: float, _: int) -> str:
    return f"{round(value, 9) + 0.0:,.10g}"
