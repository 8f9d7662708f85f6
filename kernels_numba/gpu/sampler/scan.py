"""The one pass that every row gets, and the short list that its maxima lead to."""

from typing import Any

import numpy as np

from kernels_numba.gpu.block import WARP, lane_id, warp_id
from kernels_numba.gpu.primitives import (
    bit_length,
    cluster_size,
    cluster_view,
    count_bits,
    float32_from_bits,
    float_bits,
    max_or_nan,
    shared_view,
    warp_broadcast,
)
from kernels_numba.gpu.runtime import Real, cuda, device, f32, i64, u32
from kernels_numba.gpu.sampler import workspace as w
from kernels_numba.gpu.sampler.exact import (
    HIGHEST_KEY,
    LOWEST_KEY,
    MASKED,
    MAX_VOCAB,
    WORD,
    Scale,
    beside,
    key_of,
    rank_of,
    threshold,
    tile_mass,
    value_of,
)
from kernels_numba.gpu.sampler.row import (
    ITEM_BYTES,
    PACK,
    Packs,
    Row,
    fetch_packs,
    is_fetchable,
    load_pack,
    load_packs,
    logit,
    pack_max,
    pack_reaching,
    reaching,
    starts_in_tile,
    tile_sum,
    unpack,
)
from kernels_numba.gpu.sampler.select import key_under_level, level_of
from kernels_numba.gpu.sampler.team import team_place, team_publish, team_release
from kernels_numba.gpu.sampler.variant import LARGE, RESIDENT, THREADS

_PACKS_A_GROUP = w.GROUP_SIZE // PACK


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
def _fetch_own_tile(row: Row, s: w.Summaries, tile: int) -> Any:
    starts = starts_in_tile(tile if tile < s.own_end else s.tiles)
    return fetch_packs(row, starts, RESIDENT > 1 and ITEM_BYTES == 2)


@device
def scan(row: Row, s: w.Summaries, scale: Scale, with_sums: bool) -> None:
    """Find the best of each group and tile, and if asked each tile's sum."""
    first = s.own_start + warp_id()
    if is_fetchable(row) and (RESIDENT == 1 or (ITEM_BYTES == 2 and not with_sums)):
        following = _fetch_own_tile(row, s, first)
        for tile in range(first, s.own_end, w.WARPS):
            stored, following = following, _fetch_own_tile(row, s, tile + w.WARPS)
            _note_tile(s, tile, unpack(stored), scale, with_sums)
    else:
        for tile in range(first, s.own_end, w.WARPS):
            _note_tile(s, tile, load_packs(row, starts_in_tile(tile)), scale, with_sums)


@device
def _owner_of(s: w.Summaries, tile: int) -> int:
    return i64((f32(tile) + f32(0.5)) * (f32(1) / f32(s.share)))


@device
def gather_tiles(s: w.Summaries) -> int:
    """Read the team's findings. Returns the best key among this thread's tiles."""
    best = i64(0)
    for tile in range(w.thread_id(), s.tiles, THREADS):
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
        for i in range(w.thread_id(), s.groups, THREADS):
            most = value_of(tile_best(s, i)) if i < s.tiles else MASKED
            shared_view(s.group_best, np.float32)[i] = most
    elif with_groups and cluster_size() > 1:
        # Two loads go out before either is stored.
        half = s.groups >> 2
        for i in range(w.thread_id(), half, THREADS):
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
    for tile in range(w.thread_id(), s.tiles, THREADS):
        masses[tile] = tile_mass(scale, masses[tile], value_of(tile_best(s, tile)))
        share += masses[tile]
    return share


@device
def count_level(scale: Scale, x: Real) -> None:
    cuda.atomic.add(shared_view(w.LEVEL_COUNTS, np.uint32), level_of(scale, x), u32(1))


@device
def _four_groups(s: w.Summaries, first: int) -> Any:
    best = shared_view(s.group_best + 4 * first, np.float32)
    return best[0], best[1], best[2], best[3]


@device
def count_groups(s: w.Summaries, scale: Scale) -> None:
    for first in range(4 * w.thread_id(), s.groups, 4 * THREADS):
        for best in _four_groups(s, first):
            count_level(scale, best)
    w.barrier()


@device
def floor_of_groups(s: w.Summaries, scale: Scale, floor: int, wanted: int) -> int:
    """A key that `wanted` groups reach, and so at least as many tokens; or else `floor`."""
    if wanted > s.groups:
        return floor
    counts = shared_view(w.LEVEL_COUNTS, np.uint32)
    level, _ = w.exceeds(counts, w.running_sum(counts, w.LEVELS), wanted - 1)
    return key_under_level(scale, level, f32(0.01), floor)


@device
def add_candidates(row: Row, members: int, starts: Any, every: bool) -> tuple[Real, Real]:
    """List the tokens whose bits are set. With `every`, it returns their extremes even if full."""
    lowest, highest = -MASKED, MASKED
    slot = w.count_up(w.MEMBERS, i64(count_bits(members))) if members else i64(0)
    while members and (every or slot < w.MAX_CANDIDATES):
        bit = i64(bit_length(members)) - 1
        token = starts[bit >> 3] + (bit & 7)
        x = logit(row, token)
        if slot < w.MAX_CANDIDATES:
            shared_view(w.CANDIDATES, np.int64)[slot] = rank_of(x, token)
        lowest, highest = min(lowest, x), max(highest, x)
        members, slot = members ^ 1 << bit, slot + 1
    return lowest, highest


@device
def _live_pack(i: int, packs: int) -> int:
    group = i64(shared_view(w.LIVE_GROUPS, np.uint16)[min(i, packs - 1) // _PACKS_A_GROUP])
    return group * w.GROUP_SIZE + (i & (_PACKS_A_GROUP - 1)) * PACK if i < packs else i64(MAX_VOCAB)


@device
def list_candidates(row: Row, s: w.Summaries, floor: int) -> int:
    """List every token from `floor` up, reading only the groups that hold one."""
    least = threshold(floor)
    for first in range(4 * w.thread_id(), s.groups, 4 * THREADS):
        a, b, c, d = _four_groups(s, first)
        live = i64(a >= least) | i64(b >= least) << 1 | i64(c >= least) << 2 | i64(d >= least) << 3
        slot = w.count_up(w.LIVE, i64(count_bits(live))) if live else i64(0)
        while live and slot < w.MAX_LIVE_GROUPS:
            j = i64(bit_length(live)) - 1
            shared_view(w.LIVE_GROUPS, np.uint16)[slot] = first + j
            live, slot = live ^ 1 << j, slot + 1
    w.barrier()
    if w.counted(w.LIVE) > w.MAX_LIVE_GROUPS:
        return i64(w.TOO_MANY)
    packs = w.counted(w.LIVE) * _PACKS_A_GROUP
    if packs > THREADS:
        for i in range(w.thread_id(), packs, 4 * THREADS):
            a, b = _live_pack(i, packs), _live_pack(i + THREADS, packs)
            starts = a, b, _live_pack(i + 2 * THREADS, packs), _live_pack(i + 3 * THREADS, packs)
            add_candidates(row, reaching(load_packs(row, starts), least), starts, False)
    elif w.thread_id() < packs:
        at = _live_pack(w.thread_id(), packs)
        add_candidates(row, pack_reaching(load_pack(row, at), least), (at, at, at, at), False)
    w.barrier()
    return min(w.counted(w.MEMBERS), w.TOO_MANY)
