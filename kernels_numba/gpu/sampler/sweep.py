"""The further passes that a cluster makes over a row whose kept set is too large to list."""

from typing import Any, NamedTuple

import numpy as np

from kernels_numba.gpu.block import WARP, lane_id, warp_id
from kernels_numba.gpu.primitives import (
    bit_length,
    cluster_view,
    count_bits,
    shared_view,
    strided,
    warp_barrier,
    warp_broadcast,
)
from kernels_numba.gpu.runtime import Real, cuda, device, f32, i64, u32

from . import workspace as w
from .cluster import (
    MAX_CLUSTER,
    block_in_cluster,
    cluster_publish,
    cluster_reclaim,
    cluster_release,
    cluster_share,
    cluster_size,
)
from .exact import HIGHEST_KEY, MASKED, WORD, Scale, key_of, threshold, weight
from .listing import add_candidates
from .pack import PACK, Pack, reaching, warp_total
from .row import TILE, Row, load_pack, load_packs, logit, starts_in_tile
from .scan import best_in, count_level, take_finding
from .select import Bins, bin_of, clear_bins, measure_of
from .variant import THREADS


@device
def _merge(offset: int, words: int) -> None:
    """End a pass that made a histogram of `words` int64. Pairs of counts add up as one of those."""
    if cluster_size() > 1:
        cluster_publish()
        sums = shared_view(offset, np.int64)
        share = cluster_share(words)
        first = block_in_cluster() * share
        for i in strided(first + w.thread_id(), min(first + share, words), THREADS):
            total = i64(0)
            for block in range(MAX_CLUSTER):  # a constant, so that the loads go out together
                theirs = cluster_view(offset, np.int64, block if block < cluster_size() else 0)[i]
                total += theirs if block < cluster_size() else 0
            sums[i] = total
        cluster_publish()
        for i in strided(w.thread_id(), words, THREADS):
            owner = i64(u32(i) // u32(share))
            if owner != block_in_cluster():
                sums[i] = cluster_view(offset, np.int64, owner)[i]
    w.barrier()
    cluster_release()


@device
def _count_pack(x: Pack, scale: Scale) -> None:
    for i in range(PACK):
        count_level(scale, x[i])


@device
def _read_tile(row: Row, tile: int) -> Any:
    x = load_packs(row, starts_in_tile(tile))
    warp_barrier()  # or else ptxas moves each load down to its use, and the warp waits four times
    return x


@device
def count_levels(row: Row, s: w.Summaries, scale: Scale, floor: int) -> None:
    cluster_reclaim()
    w.clear_levels()
    w.barrier()
    for tile in strided(s.first_tile, s.own_end, w.WARPS):
        if best_in(s.found, tile) >= floor:
            a, b, c, d = _read_tile(row, tile)
            _count_pack(a, scale), _count_pack(b, scale)
            _count_pack(c, scale), _count_pack(d, scale)
    _merge(w.LEVEL_COUNTS, w.LEVELS // 2)


@device
def fill_bins(row: Row, s: w.Summaries, scale: Scale, by_mass: bool, bins: Bins) -> None:
    """An exact histogram. A run in one bin costs one atomic."""
    cluster_reclaim()
    clear_bins()
    index, run = i64(0), i64(0)
    for tile in strided(s.first_tile, s.own_end, w.WARPS):
        end = (tile + 1) * TILE if best_in(s.found, tile) >= bins.low else 0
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
    cluster_reclaim()
    w.barrier()
    w.clear_census()
    w.barrier()
    floor, ceiling = threshold(low), threshold(min(high, HIGHEST_KEY) + 1)
    lowest, highest, count_above = -MASKED, MASKED, i64(0)
    for tile in strided(s.first_tile, s.own_end, w.WARPS):
        mass, members = i64(0), i64(0)
        if best_in(s.found, tile) >= low:
            x, start = _read_tile(row, tile), starts_in_tile(tile)[0]
            above = reaching(x, ceiling)
            members, count_above = reaching(x, floor) & ~above, count_above + count_bits(above)
            mass = _mass_from(x[0], scale, ceiling) + _mass_from(x[1], scale, ceiling)
            mass += _mass_from(x[2], scale, ceiling) + _mass_from(x[3], scale, ceiling)
            fits, least, most = add_candidates(row, members, start, TILE // 4)
            if not fits:
                least, most = _extremes(row, start, members)
            lowest, highest = min(lowest, least), max(highest, most)
        mass, members = warp_total(mass), w.warp_count_of(i64(count_bits(members)))
        if lane_id() == 0:
            shared_view(s.found, np.int64)[2 * tile] = mass
            shared_view(s.found, np.uint32)[4 * tile + 3] = members
    count_above = w.warp_count_of(count_above)
    low_key, high_key = w.warp_min_key(key_of(lowest)), w.warp_max_key(key_of(highest))
    if lane_id() == 0:
        w.count_up(w.ABOVE, count_above)
        cuda.atomic.min(shared_view(w.COUNTERS, np.uint32), w.LOWEST, u32(low_key))
        cuda.atomic.max(shared_view(w.COUNTERS, np.uint32), w.HIGHEST, u32(high_key))


class Census(NamedTuple):
    above: int
    members: int
    lowest: int
    highest: int


@device
def _census_of(block: int) -> Any:
    if block >= cluster_size():
        return Census(i64(0), i64(0), i64(WORD), i64(0))
    c = cluster_view(w.COUNTERS, np.uint32, block)
    return Census(i64(c[w.ABOVE]), i64(c[w.MEMBERS]), i64(c[w.LOWEST]), i64(c[w.HIGHEST]))


@device
def gather_split(s: w.Summaries) -> Census:
    """End that pass. Each block's list gains the members that the others found."""
    cluster_publish()
    each = _census_of(i64(lane_id()))
    for tile in strided(w.thread_id(), s.tiles, THREADS):
        owner = i64(u32((f32(u32(tile)) + f32(0.5)) * s.owners_per_tile))
        found = shared_view(s.found + 16 * tile, np.int64)
        if cluster_size() > 1:
            found = cluster_view(s.found + 16 * tile, np.int64, owner)
        take_finding(s, tile, found)
    above, members = w.warp_count_of(each.above), w.warp_count_of(each.members)
    lowest, highest = w.warp_min_key(each.lowest), w.warp_max_key(each.highest)
    # In a small cluster several warps copy from each block, since a remote load is slow.
    block_bits = i64(bit_length(cluster_size() - 1)) if cluster_size() > 1 else i64(0)
    step = (MAX_CLUSTER >> block_bits) * WARP
    for j in strided(warp_id(), MAX_CLUSTER if members <= w.MAX_CANDIDATES else 0, w.WARPS):
        block = j & (1 << block_bits) - 1
        first = w.warp_count_of(
            each.members if lane_id() < block or lane_id() == block_in_cluster() else 0
        )
        count = i64(0) if block == block_in_cluster() else warp_broadcast(each.members, block)
        for i in strided((j >> block_bits) * WARP + lane_id(), count, 2 * step):
            mine = shared_view(w.CANDIDATES + 8 * first, np.int64)
            theirs = cluster_view(w.CANDIDATES, np.int64, block)
            second = i + step if i + step < count else i  # two loads go out before either is stored
            mine[i], mine[second] = theirs[i], theirs[second]
    w.barrier()
    cluster_release()
    return Census(above, members, lowest, highest)
