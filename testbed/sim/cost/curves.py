"""Times as functions of a step's sizes.

Here and in the cost models, only float64 sums, products and quotients are used,
with no fast-math, so every machine gets the same nanoseconds.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

Floats = NDArray[np.float64]


class Curve(NamedTuple):
    """Nanoseconds at increasing sizes: straight between the points and beyond the last."""

    sizes: ArrayLike
    times_ns: ArrayLike


class Grid(NamedTuple):
    """Attention times over prefill tokens, their context, decodes, and their mean context."""

    axes: Sequence[ArrayLike]
    times_ns: Floats
    by_keys: bool = False  # the second axis is the mean number of keys that a prefill token sees


def line(fixed_ns: float, each_ns: float = 0.0) -> Curve:
    return Curve([0, 1], [fixed_ns, fixed_ns + each_ns])


def along(curve: Curve, sizes: Floats) -> Floats:
    """A curve's times at `sizes`. Unlike `np.interp`, it never fuses a multiply and an add."""
    known, times = np.asarray(curve.sizes, np.float64), np.asarray(curve.times_ns, np.float64)
    left = np.clip(np.searchsorted(known, sizes, "right") - 1, 0, len(known) - 2)
    share = np.maximum((sizes - known[left]) / (known[left + 1] - known[left]), 0)
    return times[left] + share * (times[left + 1] - times[left])


def add_curves(*curves: Curve) -> Curve:
    sizes = np.unique(np.concatenate([np.asarray(curve.sizes, np.float64) for curve in curves]))
    return Curve(sizes, sum(along(curve, sizes) for curve in curves))
