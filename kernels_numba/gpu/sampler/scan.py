"""The one pass that every row gets, and the floor that its maxima lead to."""

from typing import Any

import numpy as np

from kernels_numba.gpu.block import WARP, lane_id, warp_id
from kernels_numba.gpu.primitives import (
    cluster_view,
    float32_from_bits,
    float_bits,
    max_or_nan,
    shared_view,
    strided,
    warp_broadcast,
)
from kernels_numba.gpu.runtime import Real, cuda, device, f32, i64, u32
from kernels_numba.gpu.sampler import workspace as w
from kernels_numba.gpu.sampler.exact import (
    HIGHEST_KEY,
    LOWEST_KEY,
    MASKED,
    WORD,
    Scale,
    beside,
    key_of,
    tile_mass,
    value_of,
)
from kernels_numba.gpu.sampler.row import (
    FETCHABLE,
    ITEM_BYTES,
    Packs,
    Row,
    fetch_packs,
    load_packs,
    pack_max,
    starts_in_tile,
    tile_sum,
    unpack,
)
from kernels_numba.gpu.sampler.select import key_under_level, level_of
from kernels_numba.gpu.sampler.team import (
    team_place,
    team_publish,
    team_release,
    team_size,
)
from kernels_numba.gpu.sampler.variant import LARGE, RESIDENT, THREADS


@device
def _trade(a: Real, b: Real, bit: int) -> Real:
    keep, give = (b, a) if lane_id() & bit else (a, b)
    return max_or_nan(keep, float32_from_bits(warp_broadcast(float_bits(give), lane_id() ^ bit)))


@device
def _note_tile(s: w.Summaries, tile: int, x: Packs, scale: Scale, with_sums: bool) -> None:
    left = _trade(pack_max(x[0]), pack_max(x[1]), 1)
    of_group = _trade(left, _trade(pack_max(x[2]), pack_max(x[3]), 1), 2)
    if not LARGE:
        group = (lane_id() & 3) * 8 + (lane_id() >> 2)
        shared_view(s.group_best, np.float32)[tile * WARP + group] = of_group
    best, total = w.warp_max_key(key_of(of_group) if of_group == of_group else WORD), i64(0)
    if with_sums and LOWEST_KEY <= best <= HIGHEST_KEY:
        total = tile_sum(x, beside(scale, value_of(best)))
    if lane_id() == 0:
        found = shared_view(s.found, np.int64)
        found[2 * tile], found[2 * tile + 1] = total, best


@device
def fetch_own_tile(row: Row, s: w.Summaries, tile: int) -> Any:
    """Nothing is read of a tile that is another block's, or of a row that is not fetchable."""
    wanted = tile < s.own_end and row.address != 0 and FETCHABLE
    starts = starts_in_tile(tile if wanted else s.tiles)
    return fetch_packs(row, starts, RESIDENT > 1 and ITEM_BYTES == 2)


@device
def scan(row: Row, s: w.Summaries, scale: Scale, with_sums: bool, stored: Any) -> None:
    """Find the best of each group and tile, and if asked each tile's sum.

    `stored` is the warp's first tile.
    """
    tile = s.own_start + warp_id()
    if FETCHABLE and (RESIDENT == 1 or (ITEM_BYTES == 2 and not with_sums)):
        while tile < s.own_end:
            following = fetch_own_tile(row, s, tile + w.WARPS)
            _note_tile(s, tile, unpack(stored), scale, with_sums)
            stored, tile = following, tile + w.WARPS
    else:
        while tile < s.own_end:
            x = unpack(stored) if FETCHABLE else load_packs(row, starts_in_tile(tile))
            _note_tile(s, tile, x, scale, with_sums)
            tile += w.WARPS
            stored = fetch_own_tile(row, s, tile)


@device
def _owner_of(s: w.Summaries, tile: int) -> int:
    return i64(u32((f32(u32(tile)) + f32(0.5)) * s.owners_per_tile))


@device
def gather_tiles(s: w.Summaries) -> int:
    """Read the team's findings. Returns the best key among this thread's tiles."""
    best = i64(0)
    for tile in strided(w.thread_id(), s.tiles, THREADS):
        found = shared_view(s.found + 16 * tile, np.int64)
        if team_size() > 1:
            found = cluster_view(s.found + 16 * tile, np.int64, _owner_of(s, tile))
        mass, rest = found[0], found[1]
        shared_view(s.tile_mass, np.int64)[tile] = mass
        shared_view(s.tile_best, np.uint32)[tile] = rest & WORD
        shared_view(s.tile_members, np.uint32)[tile] = rest >> 32
        best = max(best, rest & WORD)
    return best


@device
def tile_best(s: w.Summaries, tile: int) -> int:
    return i64(shared_view(s.tile_best, np.uint32)[tile])


@device
def gather_scan(s: w.Summaries, with_groups: bool) -> int:
    """End the scan's pass. Returns the row's best key, or 0 in a block that is done."""
    team_publish()
    best = gather_tiles(s) if with_groups or team_place() == 0 else i64(0)
    if with_groups and LARGE:
        for i in strided(w.thread_id(), s.groups, THREADS):
            most = value_of(tile_best(s, i)) if i < s.tiles else MASKED
            shared_view(s.group_best, np.float32)[i] = most
    elif with_groups and team_size() > 1:
        # Two loads go out before either is stored.
        half = s.groups >> 2
        for i in strided(w.thread_id(), half, THREADS):
            first, second = _owner_of(s, i >> 4), _owner_of(s, (i + half) >> 4)
            at_first = cluster_view(s.group_best, np.int64, first)[i]
            at_second = cluster_view(s.group_best, np.int64, second)[i + half]
            if first != team_place():
                shared_view(s.group_best, np.int64)[i] = at_first
            if second != team_place():
                shared_view(s.group_best, np.int64)[i + half] = at_second
    best = w.block_max_key(best)
    team_release()
    return best


@device
def weigh_tiles(s: w.Summaries, scale: Scale) -> int:
    """Turn the scan's tile sums into masses. Returns this thread's share of their total."""
    masses, share = shared_view(s.tile_mass, np.int64), i64(0)
    for tile in strided(w.thread_id(), s.tiles, THREADS):
        masses[tile] = tile_mass(scale, masses[tile], value_of(tile_best(s, tile)))
        share += masses[tile]
    return share


@device
def count_level(scale: Scale, x: Real) -> None:
    cuda.atomic.add(shared_view(w.LEVEL_COUNTS, np.uint32), level_of(scale, x), u32(1))


@device
def four_groups(s: w.Summaries, first: int) -> Any:
    best = shared_view(s.group_best + 4 * first, np.float32)
    return best[0], best[1], best[2], best[3]


@device
def count_groups(s: w.Summaries, scale: Scale) -> None:
    for first in strided(4 * w.thread_id(), s.groups, 4 * THREADS):
        for best in four_groups(s, first):
            count_level(scale, best)
    w.barrier()


@device
def floor_of_groups(s: w.Summaries, scale: Scale, floor: int, wanted: int) -> int:
    """A key that `wanted` groups reach, and so at least as many tokens; or else `floor`."""
    if wanted > s.groups:
        return floor
    counts = shared_view(w.LEVEL_COUNTS, np.uint32)
    level, _ = w.exceeds(counts, w.running_sum(counts, w.LEVELS, w.LEVELS), wanted - 1)
    return key_under_level(scale, level, f32(0.01), floor)
