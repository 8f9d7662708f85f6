"""The further passes that a team makes over a row whose kept set is too large to list."""

import numpy as np

from kernels_numba.gpu.block import WARP, lane_id, warp_id
from kernels_numba.gpu.primitives import (
    cluster_view,
    count_bits,
    shared_view,
    strided,
)
from kernels_numba.gpu.runtime import Real, cuda, device, i64, u32
from kernels_numba.gpu.sampler import workspace as w
from kernels_numba.gpu.sampler.exact import MASKED, Scale, key_of, threshold, weight
from kernels_numba.gpu.sampler.listing import Census, add_candidates, gather_lists
from kernels_numba.gpu.sampler.row import (
    PACK,
    TILE,
    Pack,
    Row,
    load_pack,
    load_packs,
    logit,
    reaching,
    starts_in_tile,
    warp_total,
)
from kernels_numba.gpu.sampler.scan import count_level, gather_tiles, tile_best
from kernels_numba.gpu.sampler.select import Bins, bin_of, clear_bins, measure_of
from kernels_numba.gpu.sampler.team import (
    MAX_TEAM,
    team_place,
    team_publish,
    team_reclaim,
    team_release,
    team_share,
    team_size,
)
from kernels_numba.gpu.sampler.variant import THREADS


@device
def _merge(offset: int, words: int) -> None:
    """End a pass that made a histogram of `words` int64. Pairs of counts add up as one of those."""
    if team_size() > 1:
        team_publish()
        sums = shared_view(offset, np.int64)
        share = team_share(words)
        first = team_place() * share
        for i in strided(first + w.thread_id(), min(first + share, words), THREADS):
            total = i64(0)
            for place in range(MAX_TEAM):  # a constant, so that the loads go out together
                theirs = cluster_view(offset, np.int64, place if place < team_size() else 0)[i]
                total += theirs if place < team_size() else 0
            sums[i] = total
        team_publish()
        for i in strided(w.thread_id(), words, THREADS):
            owner = i64(u32(i) // u32(share))
            if owner != team_place():
                sums[i] = cluster_view(offset, np.int64, owner)[i]
    w.barrier()
    team_release()


@device
def _count_pack(x: Pack, scale: Scale) -> None:
    for i in range(PACK):
        count_level(scale, x[i])


@device
def count_levels(row: Row, s: w.Summaries, scale: Scale, floor: int) -> None:
    team_reclaim()
    w.clear_levels()
    w.barrier()
    for tile in strided(s.own_start + warp_id(), s.own_end, w.WARPS):
        if tile_best(s, tile) >= floor:
            a, b, c, d = load_packs(row, starts_in_tile(tile))
            _count_pack(a, scale), _count_pack(b, scale)
            _count_pack(c, scale), _count_pack(d, scale)
    _merge(w.LEVEL_COUNTS, w.LEVELS // 2)


@device
def fill_bins(row: Row, s: w.Summaries, scale: Scale, by_mass: bool, bins: Bins) -> None:
    """An exact histogram. A run in one bin costs one atomic."""
    team_reclaim()
    clear_bins()
    index, run = i64(0), i64(0)
    for tile in strided(s.own_start + warp_id(), s.own_end, w.WARPS):
        end = (tile + 1) * TILE if tile_best(s, tile) >= bins.low else 0
        for token in strided(tile * TILE + lane_id(), end, WARP):
            x = logit(row, token)
            if key_of(x) < bins.low:
                continue
            if bin_of(bins, key_of(x)) != index:
                w.atomic_add_wide(w.BIN_SUMS + 8 * index, run)
                index, run = bin_of(bins, key_of(x)), i64(0)
            run += measure_of(by_mass, scale, x)
    w.atomic_add_wide(w.BIN_SUMS + 8 * index, run)
    _merge(w.BIN_SUMS, w.BINS)


@device
def _mass_from(x: Pack, scale: Scale, floor: Real) -> int:
    mass = i64(0)
    for i in range(PACK):
        mass += weight(scale, x[i] if x[i] >= floor else MASKED)
    return mass


@device
def _extremes(row: Row, first: int, members: int) -> tuple[Real, Real]:
    """Of a lane's members. It reads them again, since keeping them until here would spill."""
    lowest, highest, at = -MASKED, MASKED, first
    while members:
        x = load_pack(row, at)
        for i in range(PACK):
            if members >> i & 1:
                lowest, highest = min(lowest, x[i]), max(highest, x[i])
        members, at = members >> PACK, at + TILE // 4
    return lowest, highest


@device
def split_at_band(row: Row, s: w.Summaries, scale: Scale, low: int, high: int) -> None:
    """Weigh and count the tokens above the band, tile by tile, and list the band's members."""
    team_reclaim()
    w.barrier()
    w.clear_census()
    w.barrier()
    floor, ceiling, lowest, highest = threshold(low), threshold(high + 1), -MASKED, MASKED
    found, count_above = shared_view(s.found, np.int64), i64(0)
    for tile in strided(s.own_start + warp_id(), s.own_end, w.WARPS):
        mass, members = i64(0), i64(0)
        if tile_best(s, tile) >= low:
            starts = starts_in_tile(tile)
            x = load_packs(row, starts)
            above = reaching(x, ceiling)
            members, count_above = reaching(x, floor) & ~above, count_above + count_bits(above)
            mass = _mass_from(x[0], scale, ceiling) + _mass_from(x[1], scale, ceiling)
            mass += _mass_from(x[2], scale, ceiling) + _mass_from(x[3], scale, ceiling)
            fits, least, most = add_candidates(row, members, starts)
            if not fits:
                least, most = _extremes(row, starts[0], members)
            lowest, highest = min(lowest, least), max(highest, most)
        mass, members = warp_total(mass), w.warp_count_of(i64(count_bits(members)))
        if lane_id() == 0:
            found[2 * tile], found[2 * tile + 1] = mass, members << 32 | tile_best(s, tile)
    count_above = w.warp_count_of(count_above)
    low_key, high_key = w.warp_min_key(key_of(lowest)), w.warp_max_key(key_of(highest))
    if lane_id() == 0:
        w.count_up(w.ABOVE, count_above)
        cuda.atomic.min(shared_view(w.COUNTERS, np.uint32), w.LOWEST, u32(low_key))
        cuda.atomic.max(shared_view(w.COUNTERS, np.uint32), w.HIGHEST, u32(high_key))


@device
def gather_split(s: w.Summaries) -> Census:
    """End that pass."""
    team_publish()
    gather_tiles(s)
    return gather_lists()
