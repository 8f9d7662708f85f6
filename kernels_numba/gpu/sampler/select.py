"""Finding where a count or a mass, in rank order, reaches a target."""

from typing import NamedTuple

import numpy as np

from kernels_numba.gpu.block import lane_id, warp_id
from kernels_numba.gpu.primitives import (
    bit_length,
    float32_from_bits,
    float_bits,
    fma,
    shared_view,
    strided,
    warp_broadcast,
)
from kernels_numba.gpu.runtime import Real, cuda, device, f32, i64, u32

from . import workspace as w
from .exact import (
    LAST_TOKEN,
    TOKEN_BITS,
    WORD,
    ZERO,
    Scale,
    key_of,
    token_at,
    value_at,
    weight,
)
from .row import TILE
from .variant import FROM_PROBS, THREADS

_ROUNDER = f32(1.5 * 2**23)
_LAST_LEVEL = f32(_ROUNDER + w.LEVELS - 1)


@device
def measure_of(by_mass: bool, scale: Scale, x: Real) -> int:
    return weight(scale, x) if by_mass else i64(1)


@device
def level_of(scale: Scale, x: Real) -> int:
    """Levels count down from the best logit, 64 for each halving of the weight."""
    if FROM_PROBS:
        gap = i64(float_bits(scale.best)) - i64(float_bits(max(x, ZERO)))
        return min((gap + 0x10000) >> 17, w.LEVELS - 1)
    level = fma(scale.best - x, f32(64) * scale.per_logit, _ROUNDER)
    return i64(float_bits(min(level, _LAST_LEVEL))) & (w.LEVELS - 1)


@device
def value_at_level(scale: Scale, level: Real) -> Real:
    if FROM_PROBS:
        return float32_from_bits(max(i64(float_bits(scale.best)) - i64(level * f32(2**17)), 0))
    return scale.best + level * (scale.lowest_gap * f32(1 / (127 * 64)))


@device
def key_under_level(scale: Scale, level: int, margin: Real, floor: int) -> int:
    if level == w.LEVELS - 1:
        return floor
    return max(key_of(value_at_level(scale, f32(level) + f32(0.5) + margin)) - 1, floor)


class Bins(NamedTuple):
    """An even split of keys or ranks from `low` to `high`, best first. Bin 0 takes all above."""

    low: int
    high: int
    shift: int


@device
def bins_over(low: int, high: int) -> Bins:
    return Bins(low, high, i64(bit_length((high - low + (high - low + 1) // 256) // w.BINS)))


@device
def bin_of(bins: Bins, place: int) -> int:
    return i64(0) if place > bins.high else 1 + ((bins.high - place) >> bins.shift)


@device
def within(bins: Bins, index: int) -> Bins:
    top = bins.high - ((index - 1) << bins.shift)
    return bins_over(max(bins.low, top - (1 << bins.shift) + 1), top)


@device
def clear_bins() -> None:
    for i in strided(w.thread_id(), w.BINS, THREADS):
        shared_view(w.BIN_SUMS, np.int64)[i] = 0
    w.barrier()


@device
def quad_sum(value: int) -> int:
    value = value + warp_broadcast(value, lane_id() ^ 1)
    return value + warp_broadcast(value, lane_id() ^ 2)


@device
def _tighten(bins: Bins, n: int) -> Bins:
    """A crowded bin mostly holds ties, so its own keys narrow it more than another round would."""
    highest, lowest = i64(0), i64(WORD)
    for i in strided(w.thread_id(), n, THREADS):
        rank = shared_view(w.CANDIDATES, np.int64)[i]
        if bins.low <= rank <= bins.high:
            highest, lowest = max(highest, rank >> TOKEN_BITS), min(lowest, rank >> TOKEN_BITS)
    highest, lowest = w.block_max_key(highest), WORD - w.block_max_key(WORD - lowest)
    low, high = lowest << TOKEN_BITS, highest << TOKEN_BITS | LAST_TOKEN
    return bins_over(max(bins.low, low), min(bins.high, high))


@device
def select_rank(n: int, by_mass: bool, target: int, scale: Scale, low: int, high: int) -> int:
    """The rank at which the `n` candidates, with keys from `low` to `high`, reach `target`."""
    candidates, sums = shared_view(w.CANDIDATES, np.int64), shared_view(w.BIN_SUMS, np.int64)
    ranks, measures = shared_view(w.FEW_RANKS, np.int64), shared_view(w.FEW_MEASURES, np.int64)
    bins = bins_over(low << TOKEN_BITS, high << TOKEN_BITS | LAST_TOKEN)
    while True:
        clear_bins()
        if w.thread_id() == 0:
            shared_view(w.COUNTERS, np.uint32)[w.FINALISTS] = 0
        for i in strided(w.thread_id(), n, THREADS):
            if bins.low <= candidates[i] <= bins.high:
                at = w.BIN_SUMS + 8 * bin_of(bins, candidates[i])
                if by_mass:
                    w.atomic_add_wide(at, weight(scale, value_at(candidates[i])))
                else:
                    cuda.atomic.add(shared_view(at, np.uint32), 0, u32(1))
        w.barrier()
        index, before = w.exceeds(sums, w.running_sum(sums, w.BINS, w.BINS), target - 1)
        bins, target = within(bins, index), target - before
        for i in strided(w.thread_id(), n, THREADS):
            if bins.low <= candidates[i] <= bins.high:
                slot = w.count_up(w.FINALISTS, 1)
                if slot < w.FEW:
                    ranks[slot] = candidates[i]
                    measures[slot] = measure_of(by_mass, scale, value_at(candidates[i]))
        w.barrier()
        finalists = w.counted(w.FINALISTS)
        if finalists <= w.FEW:
            break
        bins = _tighten(bins, n)

    for first in strided(warp_id() * 8, finalists, w.WARPS * 8):
        i, before = min(first + (lane_id() >> 2), finalists - 1), i64(0)
        for j in strided(lane_id() & 3, finalists, 4):
            before += measures[j] if ranks[j] > ranks[i] else 0
        before = quad_sum(before)
        if lane_id() == (i - first) * 4 and 0 < target - before <= measures[i]:
            shared_view(w.NOTES, np.int64)[w.CHOSEN] = ranks[i]
    w.barrier()
    return shared_view(w.NOTES, np.int64)[w.CHOSEN]


@device
def candidate_mass(n: int, scale: Scale, cutoff: int) -> int:
    share = i64(0)
    for i in strided(w.thread_id(), n, THREADS):
        rank = shared_view(w.CANDIDATES, np.int64)[i]
        share += weight(scale, value_at(rank)) if rank >= cutoff else 0
    return w.block_total(share)


@device
def add_to_tiles(s: w.Summaries, n: int, scale: Scale, cutoff: int) -> None:
    for i in strided(w.thread_id(), n, THREADS):
        rank = shared_view(w.CANDIDATES, np.int64)[i]
        if rank >= cutoff:
            tile = token_at(rank) // TILE
            w.atomic_add_wide(s.tile_mass + 8 * tile, weight(scale, value_at(rank)))
    w.barrier()
