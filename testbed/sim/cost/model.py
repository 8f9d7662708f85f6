"""One pricing formula, which every kind of cost model fills with its own numbers.

A step costs a curve over its tokens, plus a curve over its sequences, plus attention: from a
measured grid if there is one, and by the roofline otherwise. Only float64 sums, products and
quotients are used, with no fast-math, so every machine gets the same nanoseconds.
"""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from kernels_numba.cpu.jit import jit

# Slots at the head of the packed array. From `_TOKENS` on, each is a counted list's offset.
_READ_NS, _PAIR_NS, _TOKENS, _SEQUENCES, _AXES, _GRID = 0, 1, 2, 4, 6, 10
_HEAD = 11
_LONGEST_STEP_NS = 1e14


class Curve(NamedTuple):
    """Nanoseconds at increasing sizes: straight between the points and beyond the last."""

    sizes: ArrayLike
    times_ns: ArrayLike


def along(curve: Curve, sizes: NDArray[np.float64]) -> NDArray[np.float64]:
    """A curve's times at `sizes`. Unlike `np.interp`, it never fuses a multiply and an add."""
    known, times = np.asarray(curve.sizes, np.float64), np.asarray(curve.times_ns, np.float64)
    left = np.clip(np.searchsorted(known, sizes, "right") - 1, 0, len(known) - 2)
    share = np.maximum((sizes - known[left]) / (known[left + 1] - known[left]), 0)
    return times[left] + share * (times[left + 1] - times[left])


def add_curves(*curves: Curve) -> Curve:
    sizes = np.unique(np.concatenate([np.asarray(curve.sizes, np.float64) for curve in curves]))
    return Curve(sizes, sum(along(curve, sizes) for curve in curves))


class Grid(NamedTuple):
    """Attention times over prefill tokens, their context, decodes, and their mean context."""

    axes: Sequence[ArrayLike]
    times_ns: NDArray[np.float64]


class Cost:
    """Prices steps in whole nanoseconds, at least 1 each.

    `cost.time_span(...)` is this module's `time_span(cost.packed, ...)`.
    """

    def __init__(
        self,
        by_tokens: Curve,
        by_sequences: Curve,
        *,
        attention: Grid | None = None,
        read_ns: float = 0.0,
        pair_ns: float = 0.0,
    ) -> None:
        grid = [*attention.axes, attention.times_ns] if attention else [[]] * 5
        lists = [np.ravel(np.asarray(x, np.float64)) for x in (*by_tokens, *by_sequences, *grid)]
        offsets = _HEAD + np.cumsum([0] + [len(values) + 1 for values in lists[:-1]])
        counted = [np.concatenate([[len(values)], values]) for values in lists]
        self.packed = np.concatenate([[read_ns, pair_ns], offsets, *counted])
        self.time_span = partial(time_span, self.packed)


@jit
def _locate(packed: NDArray[np.float64], slot: int, size: float) -> tuple[int, float]:
    """The segment of an axis that is nearest to `size`, and how far along it `size` lies."""
    first = int(packed[slot]) + 1
    low, high = 0, int(packed[first - 1]) - 1
    while high - low > 1:
        middle = (low + high) >> 1
        if packed[first + middle] <= size:
            low = middle
        else:
            high = middle
    left, right = packed[first + low], packed[first + high]
    return low, max(0.0, (size - left) / (right - left))


@jit
def _on_curve(packed: NDArray[np.float64], slot: int, size: float) -> float:
    segment, along = _locate(packed, slot, size)
    at = int(packed[slot + 1]) + 1 + segment
    return packed[at] + along * (packed[at + 1] - packed[at])


@jit
def _on_grid(packed: NDArray[np.float64], point: tuple[float, float, float, float]) -> float:
    found = (
        _locate(packed, _AXES, point[0]),
        _locate(packed, _AXES + 1, point[1]),
        _locate(packed, _AXES + 2, point[2]),
        _locate(packed, _AXES + 3, point[3]),
    )
    total = 0.0
    for corner in range(16):
        at, weight = 0, 1.0
        for axis in range(4):
            segment, along = found[axis]
            upper = (corner >> axis) & 1
            at = at * int(packed[int(packed[_AXES + axis])]) + segment + upper
            weight *= along if upper else 1.0 - along
        total += weight * packed[int(packed[_GRID]) + 1 + at]
    return max(total, 0.0)


@jit
def _step_ns(
    packed: NDArray[np.float64],
    rows: int,
    decodes: int,
    decode_context: int,
    prefill_tokens: int,
    prefill_context: int,
    prefill_pairs: int,
) -> int:
    total = _on_curve(packed, _TOKENS, float(decodes + prefill_tokens))
    total += _on_curve(packed, _SEQUENCES, float(rows))
    if packed[int(packed[_GRID])]:
        mean_context = decode_context / max(decodes, 1)
        point = (float(prefill_tokens), float(prefill_context), float(decodes), mean_context)
        total += _on_grid(packed, point)
    else:
        read_ns, pair_ns = packed[_READ_NS], packed[_PAIR_NS]
        total += (decode_context + decodes) * max(read_ns, pair_ns)
        total += max((prefill_context + prefill_tokens) * read_ns, prefill_pairs * pair_ns)
    return int(min(max(total + 0.5, 1.0), _LONGEST_STEP_NS))


@jit
def time_span(
    packed: NDArray[np.float64],
    starts: NDArray[np.integer],
    counts: NDArray[np.integer],
    size: int,
    max_steps: int,
    now_ns: int,
    until_ns: int,
    ends_ns: NDArray[np.int64],
) -> int:
    """Price a span over `size` rows, write when each step ends, and return how many there are.

    In the first step row i computes `counts[i]` tokens after its first `starts[i]`, and in each
    later step one more. There is always one step, and more up to `max_steps` while the next
    starts before `until_ns`.
    """
    decodes = decode_context = tokens = context = pairs = 0
    for row in range(size):
        start, count = starts[row], counts[row]  # Numba widens them to 64 bits in sums and products
        if count == 1:
            decodes += 1
            decode_context += start
        else:
            tokens += count
            context += start
            pairs += count * start + count * (count + 1) // 2
    steps = 0
    while True:
        now_ns += _step_ns(packed, size, decodes, decode_context, tokens, context, pairs)
        ends_ns[steps] = now_ns
        steps += 1
        if steps >= max_steps or now_ns >= until_ns:
            return steps
        decode_context += decodes + context + tokens
        decodes, tokens, context, pairs = size, 0, 0, 0
