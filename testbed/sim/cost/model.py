"""One pricing formula, which every kind of cost model fills with its own numbers.

A step costs a curve over its tokens, a curve over its rows of logits, and attention: from a
measured grid if there is one, and by the roofline otherwise. Drafting and the host come on top.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kernels_numba.cpu.jit import jit
from testbed.sim.cost.curves import Curve, Floats, Grid

# Slots at the head of the packed array. From `_TOKENS` on, each is a counted list's offset.
_SKEW, _CHUNKS_APART, _BY_KEYS, _HOST_NS, _HOST_HIDES, _DRAFTS, _DRAFTER_SHARE = range(7)
_TOKENS, _SEQUENCES, _LAYERS, _AXES, _GRID = 7, 9, 11, 12, 16
_HEAD = 17
_LONGEST_STEP_NS = 1e14
NO_WINDOW = 2**40

Ints = NDArray[np.integer]
# The rows of a span: their contexts, their first counts, how they grow, and the drafts they lack.
Rows = tuple[Ints, Ints, Ints, Ints]

_priced = jit(_nrt=False, nogil=False)  # reference counts and the GIL would cost more than the work


class AttentionLayers(NamedTuple):
    """The roofline of all layers that have one window."""

    window: int
    read_ns: float  # a token's KV
    decode_pair_ns: float  # the arithmetic for a query and a token of its context
    prefill_pair_ns: float


class Kernels(NamedTuple):
    """The GPU's time for one pass through the model."""

    by_tokens: Curve
    by_sequences: Curve
    layers: Sequence[AttentionLayers] = ()
    attention: Grid | None = None
    skew: float = 0.0  # how far uneven decodes move from their mean context's time to the longest's
    chunks_apart: bool = False  # or else a step's prefill chunks are priced as one


class Cost:
    """Prices steps in whole nanoseconds, at least 1 each.

    `time_span` and `retime_span` are this module's, with these numbers. A row of up to `1 + drafts`
    tokens is a decode, and a drafter has `drafter_share` of the model's layers.
    """

    def __init__(
        self,
        kernels: Kernels,
        host_ns: float = 0.0,
        host_hides: bool = False,
        drafts: int = 0,
        drafter_share: float = 0.0,
    ) -> None:
        grid = kernels.attention
        parts = (
            *kernels.by_tokens,
            *kernels.by_sequences,
            kernels.layers,
            *([*grid.axes, grid.times_ns] if grid else [[]] * 5),
        )
        lists = [np.ravel(np.asarray(part, np.float64)) for part in parts]
        offsets = _HEAD + np.cumsum([0] + [len(values) + 1 for values in lists[:-1]])
        counted = [np.concatenate([[len(values)], values]) for values in lists]
        numbers = [kernels.skew, kernels.chunks_apart, bool(grid and grid.by_keys)]
        numbers += [host_ns, host_hides, drafts, drafter_share]
        self.packed = np.concatenate([numbers, offsets, *counted])
        self.time_span = partial(time_span, self.packed)
        self.retime_span = partial(retime_span, self.packed)
        # Fewer drafts never take longer. Measured times need not be so.
        curves = kernels.by_tokens.times_ns, kernels.by_sequences.times_ns
        self.monotonic = not grid and all((np.diff(times) >= 0).all() for times in curves)


@_priced
def _locate(packed: Floats, slot: int, size: float) -> tuple[int, float]:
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


@_priced
def _on_curve(packed: Floats, slot: int, size: float) -> float:
    segment, along = _locate(packed, slot, size)
    at = int(packed[slot + 1]) + 1 + segment
    return packed[at] + along * (packed[at + 1] - packed[at])


@_priced
def _on_grid(packed: Floats, point: tuple[float, float, float, float]) -> float:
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


@_priced
def _row(packed: Floats, rows: Rows, row: int, step: int) -> tuple[Any, Any]:
    """A row's context and its new tokens, in that step of a span."""
    starts, counts, grown, missing = rows
    start, count = np.int64(starts[row]), np.int64(counts[row])
    if step == 0:
        return start, count
    if len(grown):
        width = 1 + np.int64(packed[_DRAFTS])
        start += count + grown[step, row] - width
        return start, width - missing[step, row] if len(missing) else width
    return start + count + step - 1, 1


@_priced
def _add_roofline_attention(total: float, packed: Floats, rows: Rows, step: int) -> float:
    first = int(packed[_LAYERS]) + 1
    for at in range(first, first + int(packed[first - 1]), 4):
        window, read_ns = int(packed[at]), packed[at + 1]
        decode_reads = decode_pairs = prefill_reads = prefill_pairs = 0
        for row in range(len(rows[0])):
            start, count = _row(packed, rows, row, step)
            reads = min(start, window - 1) + count
            growing = max(min(window - start, count), 0)  # queries that still see every token
            pairs = growing * start + growing * (growing + 1) // 2 + (count - growing) * window
            if count <= 1 + packed[_DRAFTS]:
                decode_reads += reads
                decode_pairs += pairs
            else:
                prefill_reads += reads
                prefill_pairs += pairs
        total += max(decode_reads * read_ns, decode_pairs * packed[at + 2])
        total += max(prefill_reads * read_ns, prefill_pairs * packed[at + 3])
    return total


@_priced
def _measured_attention(packed: Floats, rows: Rows, step: int) -> float:
    decodes = decode_context = longest = tokens = context = pairs = 0
    for row in range(len(rows[0])):
        start, count = _row(packed, rows, row, step)
        if count <= 1 + packed[_DRAFTS]:
            decodes += 1
            decode_context += start
            longest = max(longest, start)
        else:
            tokens += count
            context += start
            pairs += count * (2 * start + count)  # of a query and a key, doubled
    chunk, before, saved = float(tokens), float(context), 0.0
    if tokens and packed[_BY_KEYS]:
        before = pairs / chunk / 2
    elif tokens and packed[_CHUNKS_APART]:
        # The grid has one chunk a step, but the chunks of several prompts do not see each other.
        before = max((pairs / chunk - chunk) / 2, 0.0)
        saved = max(1 - pairs / (chunk * chunk), 0.0) * _on_grid(packed, (chunk, 0.0, 0.0, 0.0))
    even = _on_grid(packed, (chunk, before, float(decodes), decode_context / max(decodes, 1)))
    if packed[_SKEW] and decodes > 1:
        all_longest = _on_grid(packed, (chunk, before, float(decodes), float(longest)))
        even += packed[_SKEW] * max(all_longest - even, 0.0)
    return max(even - saved, 0.0)


@_priced
def _step_ns(packed: Floats, rows: Rows, step: int) -> int:
    drafts, size = packed[_DRAFTS], len(rows[0])
    tokens = logit_rows = size
    for row in range(size if step == 0 or len(rows[2]) else 0):
        count = _row(packed, rows, row, step)[1]
        tokens += count - 1
        if count <= 1 + drafts:
            logit_rows += count - 1
    layers_ns = _on_curve(packed, _TOKENS, float(tokens))
    total = matrices_ns = layers_ns + _on_curve(packed, _SEQUENCES, float(logit_rows))
    if packed[int(packed[_GRID])]:
        total += _measured_attention(packed, rows, step)
    else:
        total = _add_roofline_attention(total, packed, rows, step)
    share, host_ns = packed[_DRAFTER_SHARE], packed[_HOST_NS]
    if share:
        # Its first pass takes all of the step's tokens, and each later one a token a row.
        passes_ns = layers_ns + (drafts - 1) * _on_curve(packed, _TOKENS, float(size))
        passes_ns += drafts * (total - matrices_ns)
        total += share * passes_ns + drafts * _on_curve(packed, _SEQUENCES, float(size))
    total = max(total, host_ns) if packed[_HOST_HIDES] else total + host_ns
    return int(min(max(total + 0.5, 1.0), _LONGEST_STEP_NS))


@_priced
def time_span(
    packed: Floats,
    grown: Ints,
    starts: Ints,
    counts: Ints,
    now_ns: int,
    until_ns: int,
    ends_ns: NDArray[np.int64],
) -> int:
    """Price a span, write when each step ends, and return how many there are.

    In the first step row i computes `counts[i]` tokens after its first `starts[i]`, and in each
    later step one more, or with `grown` one and its drafts. There is always one step, and more up
    to `len(ends_ns)` while the next starts before `until_ns`.
    """
    steps = 0
    while True:
        now_ns += _step_ns(packed, (starts, counts, grown, grown[:0]), steps)
        ends_ns[steps] = now_ns
        steps += 1
        if steps >= len(ends_ns) or now_ns >= until_ns:
            return steps


@_priced
def retime_span(
    packed: Floats, starts: Ints, counts: Ints, grown: Ints, missing: Ints, ends_ns: Ints
) -> None:
    """Price the later steps again, in which row i turned out to lack `missing[step, i]` drafts."""
    for step in range(1, len(ends_ns)):
        ends_ns[step] = ends_ns[step - 1] + _step_ns(packed, (starts, counts, grown, missing), step)
