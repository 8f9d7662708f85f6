"""The list of the tokens from a floor up."""

import numpy as np

from kernels_numba.gpu.block import WARP, lane_id, warp_id
from kernels_numba.gpu.primitives import (
    count_bits,
    highest_bit,
    shared_view,
    strided,
    warp_broadcast,
)
from kernels_numba.gpu.runtime import Real, device, i64, u32

from . import workspace as w
from .exact import (
    MASKED,
    MAX_VOCAB,
    WORD,
    rank_of,
    threshold,
)
from .pack import PACK, pack_reaching, push_if_under, reaching
from .row import GROUP, Row, load_pack, load_packs, logit
from .scan import four_groups, of_pack
from .variant import THREADS


@device
def add_candidates(row: Row, members: int, start: int, pack_stride: int) -> tuple[bool, Real, Real]:
    """List the tokens whose bits are set. Returns whether there was room, and their extremes."""
    count, lowest, highest = i64(count_bits(members)), -MASKED, MASKED
    slot = w.count_up(w.MEMBERS, count) if members else i64(0)
    fits = slot + count <= w.MAX_CANDIDATES
    while members and fits:
        bit = i64(highest_bit(members))
        token = i64(u32(start + bit + (bit >> 3) * (pack_stride - PACK)))
        x = logit(row, token)
        shared_view(w.CANDIDATES, np.int64)[slot] = rank_of(x, token)
        lowest, highest = min(lowest, x), max(highest, x)
        members, slot = i64(u32(members ^ 1 << bit)), slot + 1
    return fits, lowest, highest


@device
def _start_in_live_groups(i: int, live: int, size: int) -> int:
    """Where the i-th run of `size` tokens starts, in the `live` groups laid end to end."""
    runs = w.GROUP_SIZE // size
    if i >= live * runs:
        return i64(MAX_VOCAB)
    group = i64(shared_view(w.LIVE_GROUPS, np.uint16)[u32(i) // u32(runs)])
    return group * w.GROUP_SIZE + (i & (runs - 1)) * size


@device
def _transpose_bytes(word: int) -> int:
    """Byte p of lane q becomes byte q of lane p, among four neighbouring lanes."""
    for bit in range(1, 3):
        other = i64(warp_broadcast(u32(word), lane_id() ^ bit))
        low = 0xFF00FF if bit == 1 else 0xFFFF
        if lane_id() & bit:
            word = word & ~low | other >> 8 * bit & low
        else:
            word = word & low | (other & low) << 8 * bit
    return i64(u32(word))


@device
def _list_from_many_groups(row: Row, live: int, floor: Real) -> None:
    """Four lanes read four groups together, a pack of each. Then each lists one group."""
    first_of_warp, at = warp_broadcast(u32(warp_id()), 0) * WARP, (lane_id() & 3) * PACK
    for first in strided(first_of_warp, live * (w.GROUP_SIZE // GROUP), THREADS):
        start = _start_in_live_groups(first + lane_id(), live, GROUP)
        a, b, c, d = of_pack(start, 0), of_pack(start, 1), of_pack(start, 2), of_pack(start, 3)
        members = reaching(load_packs(row, (a + at, b + at, c + at, d + at)), floor)
        add_candidates(row, _transpose_bytes(members), start, PACK)


@device
def _find_live_groups(s: w.Summaries, floor: Real) -> None:
    """List the groups whose best is at least `floor`. A thread notes up to 32, then adds them."""
    for first in strided(4 * w.thread_id(), s.groups, 32 * THREADS):
        under, last = u32(WORD), first
        for last in strided(first, min(first + 32 * THREADS, s.groups), 4 * THREADS):
            a, b, c, d = four_groups(s, last)
            under = push_if_under(push_if_under(under, d, floor), c, floor)
            under = push_if_under(push_if_under(under, b, floor), a, floor)
        live = i64(u32(~under))
        slot = w.count_up(w.LIVE, i64(count_bits(live))) if live else i64(0)
        fits = slot + count_bits(live) <= w.MAX_LIVE_GROUPS
        while live and fits:
            bit = i64(highest_bit(live))
            shared_view(w.LIVE_GROUPS, np.uint16)[slot] = last - (bit & ~3) * THREADS + (bit & 3)
            live, slot = i64(u32(live ^ 1 << bit)), slot + 1


@device
def list_candidates(row: Row, s: w.Summaries, floor: int) -> int:
    """List every token from `floor` up, reading only the groups that hold one."""
    least = threshold(floor)
    _find_live_groups(s, least)
    w.barrier()
    live = w.counted(w.LIVE)
    packs = live * (w.GROUP_SIZE // PACK)
    if live > w.MAX_LIVE_GROUPS:
        if w.thread_id() == 0:
            w.count_up(w.MEMBERS, w.TOO_MANY)
    elif packs > THREADS:
        _list_from_many_groups(row, live, least)
    elif w.thread_id() < packs:
        start = _start_in_live_groups(w.thread_id(), live, PACK)
        add_candidates(row, pack_reaching(load_pack(row, start), least), start, PACK)
    w.barrier()
    return min(w.counted(w.MEMBERS), w.TOO_MANY)
