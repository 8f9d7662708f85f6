"""The search for a cutoff that too many tokens are over to list. It fills `tile_mass`."""

import numpy as np

from kernels_numba.gpu.primitives import shared_view, strided
from kernels_numba.gpu.runtime import Real, device, f32, f64, i64

from . import workspace as w
from .call import NO_TARGET
from .exact import (
    TOKEN_BITS,
    Scale,
    flush,
    key_of,
    rank_of,
    value_of,
    weight,
    weightless_floor,
)
from .row import TILE, Row, logit
from .select import (
    add_to_tiles,
    bins_over,
    candidate_mass,
    key_under_level,
    measure_of,
    select_rank,
    value_at_level,
    within,
)
from .sweep import count_levels, fill_bins, gather_split, split_at_band
from .variant import THREADS


@device
def total_tile_mass(s: w.Summaries) -> int:
    share = i64(0)
    for tile in strided(w.thread_id(), s.tiles, THREADS):
        share += shared_view(s.tile_mass, np.int64)[tile]
    return w.block_total(share)


@device
def _keep_ties(row: Row, s: w.Summaries, scale: Scale, x: Real, wanted: int) -> int:
    """Keep the first `wanted` members of a band that holds only the logit x."""
    members, is_tie = shared_view(s.tile_members, np.uint32), shared_view(w.LEVEL_COUNTS, np.uint32)
    tile, before = w.exceeds(members, w.running_sum(members, s.tiles, w.MAX_TILES), wanted - 1)
    for i in strided(w.thread_id(), tile + 1, THREADS):
        kept = i64(members[i]) if i < tile else wanted - before
        shared_view(s.tile_mass, np.int64)[i] += weight(scale, x) * kept
    for j in range(TILE // THREADS):
        i = w.thread_id() * (TILE // THREADS) + j
        is_tie[i] = flush(logit(row, tile * TILE + i)) == x
    index, _ = w.exceeds(is_tie, w.running_sum(is_tie, TILE, TILE), wanted - before - 1)
    return rank_of(x, tile * TILE + index)


@device
def _guess_band(
    row: Row, s: w.Summaries, scale: Scale, floor: int, by_mass: bool, target: int, row_mass: int
) -> tuple[int, int]:
    count_levels(row, s, scale, weightless_floor(scale) if row_mass else floor)
    estimates = shared_view(w.CANDIDATES, np.int64)
    for j in range(w.LEVELS_A_THREAD):
        level = w.thread_id() * w.LEVELS_A_THREAD + j
        each = measure_of(by_mass, scale, value_at_level(scale, f32(level)))
        estimates[level] = i64(shared_view(w.LEVEL_COUNTS, np.uint32)[level]) * each
    sums, level = w.running_sum(estimates, w.LEVELS, w.LEVELS), i64(w.LEVELS - 1)
    if row_mass:
        target = i64(f64(target) * (f64(sums.total) / f64(row_mass)))
    if 0 < target <= sums.total:
        level, _ = w.exceeds(estimates, sums, target - 1)
    low = key_under_level(scale, level, f32(0.5), floor)
    return low, max(key_of(value_at_level(scale, f32(max(level - 1, 0)))) + 1, low)


@device
def search_row(
    row: Row, s: w.Summaries, scale: Scale, floor: int, by_mass: bool, target: int, row_mass: int
) -> int:
    """The rank at which the tokens from `floor` up reach `target`; the floor if they never do."""
    low, high, certain = floor, floor - 1, False  # splitting at an empty band weighs all over it
    if target != NO_TARGET:
        low, high = _guess_band(row, s, scale, floor, by_mass, target, row_mass)
    while True:
        split_at_band(row, s, scale, low, high)
        band = gather_split(s)
        if high < low:
            return floor << TOKEN_BITS

        left, inside = target - (total_tile_mass(s) if by_mass else band.above), i64(NO_TARGET)
        tied, listed = band.lowest == band.highest, band.members <= w.MAX_CANDIDATES
        each = measure_of(by_mass and tied, scale, value_of(band.lowest))
        if tied or not by_mass:
            inside = band.members * each
        elif listed:
            inside = candidate_mass(band.members, scale, i64(0))
        if 0 < left <= inside:
            if tied:
                return _keep_ties(row, s, scale, value_of(band.lowest), (left - 1) // each + 1)
            if listed:
                cutoff = select_rank(band.members, by_mass, left, scale, band.lowest, band.highest)
                add_to_tiles(s, band.members, scale, cutoff)
                return cutoff
            certain = certain or not by_mass
        elif left > 0 and low == floor:
            high = floor - 1
            continue

        # The guess missed or the band is crowded: close in by an exact histogram.
        bins = bins_over(floor, key_of(scale.best))
        if certain:
            bins = bins_over(band.lowest, band.highest)
        fill_bins(row, s, scale, by_mass, bins)
        exact = shared_view(w.BIN_SUMS, np.int64)
        sums = w.running_sum(exact, w.BINS, w.BINS)
        low, high, certain = floor, floor - 1, True
        if sums.total >= target:
            low, high, _ = within(bins, w.exceeds(exact, sums, target - 1)[0])
