"""Checks of single arguments, and the hint for a name that is not known."""

import difflib
from collections.abc import Iterable
from typing import Any

import numpy as np


def one_of(name: str, value: Any, *choices: Any) -> Any:
    if not (value is None or isinstance(value, str)) or value not in choices:
        raise ValueError(f"{name} must be {' or '.join(map(repr, choices))}, not {value!r}")
    return value


def bounded_int(name: str, value: Any, low: int, high: int) -> int:
    if isinstance(value, bool) or not isinstance(value, int | np.integer):
        raise TypeError(f"{name} must be an integer, not {value!r:.60}")
    if not low <= value <= high:
        raise ValueError(f"{name} must be from {low:,} to {high:,}, not {value:,}")
    return int(value)


def nearest(name: object, known: Iterable[str]) -> str:
    """The end of a message about an unknown name: the nearest right one, or all of them."""
    names = list(known)
    wanted = str(name).lower().replace("-", "_")
    close = difflib.get_close_matches(wanted, names, n=1) or [
        other for other in names if len(wanted) > 2 and wanted in other
    ]
    if close:
        return f"; did you mean {close[0]!r}?"
    return f"; choose from {', '.join(names)}" if names else ""
