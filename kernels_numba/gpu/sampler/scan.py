"""The one pass that every row gets, and the floor that its maxima lead to."""

from typing import Any

import numpy as np

from kernels_numba.gpu.block import WARP, lane_id
from kernels_numba.gpu.primitives import (
    any_view,
    load_16_bytes,
    max_or_nan,
    shared_address,
    shared_view,
    strided,
    view,
    warp_ballot,
    warp_broadcast,
)
from kernels_numba.gpu.runtime import Real, cuda, device, f32, i64, u32

from . import workspace as w
from .call import real_of_lane
from .collect import collect
from .exact import (
    MASKED,
    WORD,
    Scale,
    beside,
    is_finite_key,
    key_of,
    raw_scale,
    tile_mass,
    value_of,
)
from .pack import (
    ITEM_BYTES,
    MASKED_WORD,
    PACK,
    ban,
    pack_sum,
    stored_max,
    tile_sum,
    warp_total,
    widen_pack,
)
from .row import (
    GROUP,
    TILE,
    GroupEdits,
    Row,
    banned_at,
    edits_at,
    fetch_packs,
    starts_in_tile,
    unpack,
)
from .select import key_under_level, level_of
from .variant import ALIGNED, EDITED, FROM_PROBS, LARGE, RESIDENT, THREADS

# Where registers allow, a tile is fetched before the one ahead of it is worked on.
FETCHES_EARLY = RESIDENT == 1 or (ITEM_BYTES == 2 and not FROM_PROBS)
_COPIERS, _PATCHES_AT_ONCE = THREADS - WARP, 4 if RESIDENT == 1 else 1
_NO_PACKS = ((MASKED_WORD,) * (PACK * ITEM_BYTES // 4),) * 4


@device
def start_of_group(tile: int) -> int:
    """Four neighbouring lanes share four groups, a pack of each. Each looks after one group."""
    return tile * TILE + ((lane_id() & 3) * 8 + (lane_id() >> 2)) * GROUP


@device
def of_pack(of_group: int, p: int) -> int:
    return i64(warp_broadcast(u32(of_group), lane_id() & ~3 | p))


@device
def fetch_own_tile(row: Row, s: w.Summaries, tile: int, later: bool) -> Any:
    """A lane's four packs, and its group's bans. Nothing is read of another block's tile."""
    tile = tile if tile < s.own_end else s.tiles
    # Reading token by token always touches the row, and a place without a draft has none.
    if not ALIGNED and tile == s.tiles:
        return _NO_PACKS, i64(0)
    # A float32 pack takes two loads, of which the second needs L1.
    packs = fetch_packs(row, starts_in_tile(tile), (RESIDENT > 1 or later) and ITEM_BYTES == 2)
    return packs, banned_at(row, start_of_group(tile))


@device
def with_patches_nearby(row: Row) -> Row:
    """A scan reads a copy of the patches in shared memory, which lasts until candidates come.

    The last warp is left free for the settings, and a barrier must follow.
    """
    patches = row.patches
    if EDITED and patches and row.address:
        used = i64(warp_broadcast(view(patches, np.uint32)[0], 0))
        if used <= 8 * w.MAX_CANDIDATES:
            end = used if w.thread_id() < _COPIERS else 0
            for at in strided(16 * w.thread_id(), end, 16 * _COPIERS):
                copy = shared_view(w.CANDIDATES + at, np.uint32)
                copy[0], copy[1], copy[2], copy[3] = load_16_bytes(patches + at)
            patches = shared_address(w.CANDIDATES)
    return Row(row.address, row.item_stride, row.vocab, patches, row.allowed, row.allowed_stride)


@device
def _trade(a: Real, b: Real, bit: int) -> Real:
    keep, give = (b, a) if lane_id() & bit else (a, b)
    return max_or_nan(keep, real_of_lane(give, lane_id() ^ bit))


@device
def key_or_nan(x: Real) -> int:
    return key_of(x) if x == x else i64(WORD)


@device
def edit_and_find_best(row: Row, packs: Any, edits: GroupEdits) -> tuple[Any, Real]:
    """The packs with their banned and patched logits hidden, and the best of the lane's group."""
    a, b, c, d = packs
    if EDITED:
        hidden, byte = edits.banned | edits.patched, (lane_id() & 3) * PACK
        if warp_ballot(hidden != 0):
            a, b = ban(a, of_pack(hidden, 0) >> byte), ban(b, of_pack(hidden, 1) >> byte)
            c, d = ban(c, of_pack(hidden, 2) >> byte), ban(d, of_pack(hidden, 3) >> byte)
    left = _trade(stored_max(a), stored_max(b), 1)
    best = _trade(left, _trade(stored_max(c), stored_max(d), 1), 2)
    if EDITED:
        rest, at = edits.patched, edits.first
        while rest:
            # Common tokens have neighbouring ids, so some groups are full. Their loads overlap.
            for _ in range(_PATCHES_AT_ONCE):
                x = any_view(row.patches + at, np.float32)[0] if rest else MASKED
                best = max_or_nan(best, x + MASKED if rest & -rest & edits.banned else x)
                rest, at = i64(u32(rest & (rest - 1))), at + 4
    return (a, b, c, d), best


@device
def _note(found: int, tile: int, total: int, best: int) -> None:
    if lane_id() == 0:
        finding = shared_view(found + 16 * tile, np.int64)
        finding[0], finding[1] = total, best


@device
def _pack_sums(
    row: Row, stored: Any, edits: GroupEdits, p: int, scale: Scale, sums: bool, raw_sums: bool
) -> tuple[int, int]:
    if EDITED and row.patches:
        edits = GroupEdits(
            of_pack(edits.banned, p), of_pack(edits.patched, p), of_pack(edits.first, p)
        )
    x = unpack(row, stored, edits, lane_id() * PACK)
    total = pack_sum(x, scale) if sums else i64(0)
    return total, pack_sum(x, raw_scale(scale.best)) if raw_sums else i64(0)


@device
def _scan_tile(
    row: Row, s: w.Summaries, scale: Scale, sums: bool, raw_sums: bool, tile: int, fetched: Any
) -> None:
    (a, b, c, d), banned = fetched
    if EDITED and raw_sums:
        most = max_or_nan(max_or_nan(stored_max(a), stored_max(b)), stored_max(c))
        best, total = w.warp_max_key(key_or_nan(max_or_nan(most, stored_max(d)))), i64(0)
        if is_finite_key(best):
            x = widen_pack(a), widen_pack(b), widen_pack(c), widen_pack(d)
            total = tile_sum(x, raw_scale(value_of(best)))
        _note(s.raw_found, tile, total, best)
    edits = edits_at(row, start_of_group(tile), banned)
    (a, b, c, d), of_group = edit_and_find_best(row, (a, b, c, d), edits)
    if not LARGE:
        shared_view(s.group_best, np.float32)[start_of_group(tile) >> 5] = of_group
    best, total, raw_total = w.warp_max_key(key_or_nan(of_group)), i64(0), i64(0)
    with_raw = raw_sums and not EDITED  # an unedited row's two sums have the same gaps
    if (sums or with_raw) and is_finite_key(best):
        near = beside(scale, value_of(best))
        of_a, raw_a = _pack_sums(row, a, edits, 0, near, sums, with_raw)
        of_b, raw_b = _pack_sums(row, b, edits, 1, near, sums, with_raw)
        of_c, raw_c = _pack_sums(row, c, edits, 2, near, sums, with_raw)
        of_d, raw_d = _pack_sums(row, d, edits, 3, near, sums, with_raw)
        total = warp_total(of_a + of_b + of_c + of_d) if sums else total
        raw_total = warp_total(raw_a + raw_b + raw_c + raw_d) if with_raw else raw_total
    _note(s.found, tile, total, best)
    if with_raw:
        _note(s.raw_found, tile, raw_total, best)


@device
def _scan_tiles(
    row: Row, s: w.Summaries, scale: Scale, sums: bool, raw_sums: bool, early: bool, fetched: Any
) -> None:
    for tile in strided(s.first_tile, s.own_end, w.WARPS):
        following = fetch_own_tile(row, s, tile + w.WARPS, True) if early else fetched
        _scan_tile(row, s, scale, sums, raw_sums, tile, fetched)
        fetched = following if early else fetch_own_tile(row, s, tile + w.WARPS, True)


@device
def scan(
    row: Row, s: w.Summaries, scale: Scale, sums: bool, raw_sums: bool, groups: bool, first: Any
) -> None:
    """Scan this block's tiles, and send what it found to the first block.

    `first` is the warp's first tile.
    """
    # The usual cases have loops of their own, with no branch in them.
    no, yes, early = np.bool_(False), np.bool_(True), np.bool_(RESIDENT == 1)
    if not sums and not raw_sums:
        _scan_tiles(row, s, scale, no, no, np.bool_(FETCHES_EARLY), first)
    elif not EDITED and not raw_sums:
        _scan_tiles(row, s, scale, yes, no, early, first)
    else:
        _scan_tiles(row, s, scale, sums, raw_sums or not EDITED, early, first)
    raw_bytes, group_bytes = 16 if raw_sums else 0, 4 * WARP if groups and not LARGE else 0
    parts = (s.found, i64(16)), (s.raw_found, i64(raw_bytes)), (s.group_best, i64(group_bytes))
    collect(s.own_start, s.own_end, s.tiles, parts)


@device
def best_in(found: int, tile: int) -> int:
    return i64(shared_view(found + 16 * tile + 8, np.uint32)[0])


@device
def raise_to_best(note: int, s: w.Summaries, found: int) -> None:
    """A barrier must follow."""
    if warp_ballot(w.thread_id() < s.tiles):
        best = i64(0)
        for tile in strided(w.thread_id(), s.tiles, THREADS):
            best = max(best, best_in(found, tile))
        best = w.warp_max_key(best)
        if lane_id() == 0:
            cuda.atomic.max(shared_view(w.NOTES, np.uint32), 2 * note, u32(best))


@device
def take_finding(s: w.Summaries, tile: int, found: Any) -> None:
    mass, rest = found[0], found[1]
    shared_view(s.tile_mass, np.int64)[tile] = mass
    shared_view(s.tile_best, np.uint32)[tile] = rest & WORD
    shared_view(s.tile_members, np.uint32)[tile] = rest >> 32


@device
def tile_best(s: w.Summaries, tile: int) -> int:
    return i64(shared_view(s.tile_best, np.uint32)[tile])


@device
def take_tiles_as_groups(s: w.Summaries) -> None:
    for i in strided(w.thread_id(), s.groups, THREADS):
        tile = i if LARGE else i >> 5
        most = value_of(best_in(s.found, tile)) if tile < s.tiles else MASKED
        shared_view(s.group_best, np.float32)[i] = most
    w.barrier()


@device
def finish_scan(s: w.Summaries, with_groups: bool) -> int:
    """Lay out the scan's findings in the first block. Returns the row's best key."""
    for tile in strided(w.thread_id(), s.tiles, THREADS):
        take_finding(s, tile, shared_view(s.found + 16 * tile, np.int64))
    raise_to_best(w.ROW_BEST, s, s.found)
    if LARGE and with_groups:
        take_tiles_as_groups(s)
    w.barrier()
    # The reduction shows the compiler that all lanes agree.
    return w.warp_max_key(shared_view(w.NOTES, np.int64)[w.ROW_BEST])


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
