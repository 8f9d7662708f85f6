"""HTML in which every string is text, unless this module has made it."""

import html
from collections.abc import Iterable, Sequence

from testbed.results.display import printable


class Html(str):
    """Markup, as against text."""


def tag(name: str, /, *children: str, **attributes: str) -> Html:
    """`class_` stands for `class`, and `http_equiv` for `http-equiv`."""
    pairs = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{_escaped(value)}"'
        for key, value in attributes.items()
    )
    if name in ("img", "meta"):
        return Html(f"<{name}{pairs}>\n")
    inner = "".join(each if isinstance(each, Html) else _escaped(each) for each in children)
    return Html(f"<{name}{pairs}>{inner}</{name}>\n")


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> Html:
    head = tag("thead", tag("tr", *(tag("th", cell) for cell in header)))
    body = tag("tbody", *(tag("tr", *(tag("td", cell) for cell in row)) for row in rows))
    return tag("div", tag("table", head, body), class_="table")


def preformatted(text: str) -> Html:
    return tag("pre", Html("\n".join(map(_escaped, text.split("\n")))))


def _escaped(text: str) -> str:
    return html.escape(text if text.isprintable() else printable(text))
