"""The list of the tokens from a floor up."""

from typing import Any

import numpy as np

from kernels_numba.gpu.primitives import (
    count_bits,
    highest_bit,
    shared_view,
    strided,
)
from kernels_numba.gpu.runtime import Real, device, i64, u32

from . import workspace as w
from .exact import (
    MASKED,
    MAX_VOCAB,
    rank_of,
    threshold,
)
from .pack import PACK, pack_reaching, reaching
from .row import Row, load_pack, load_packs, logit
from .scan import four_groups
from .variant import THREADS

_PACKS_A_GROUP = w.GROUP_SIZE // PACK


@device
def add_candidates(row: Row, members: int, starts: Any) -> tuple[bool, Real, Real]:
    """List the tokens whose bits are set. Returns whether there was room, and their extremes."""
    count, lowest, highest = i64(count_bits(members)), -MASKED, MASKED
    slot = w.count_up(w.MEMBERS, count) if members else i64(0)
    fits, (a, b, c, d) = slot + count <= w.MAX_CANDIDATES, starts
    while members and fits:
        bit = i64(highest_bit(members))
        token = ((d if bit & 8 else c) if bit & 16 else (b if bit & 8 else a)) + (bit & 7)
        x = logit(row, token)
        shared_view(w.CANDIDATES, np.int64)[slot] = rank_of(x, token)
        lowest, highest = min(lowest, x), max(highest, x)
        members, slot = i64(u32(members ^ 1 << bit)), slot + 1
    return fits, lowest, highest


@device
def _live_pack(i: int, packs: int) -> int:
    group = i64(
        shared_view(w.LIVE_GROUPS, np.uint16)[u32(min(i, packs - 1)) // u32(_PACKS_A_GROUP)]
    )
    return group * w.GROUP_SIZE + (i & (_PACKS_A_GROUP - 1)) * PACK if i < packs else i64(MAX_VOCAB)


@device
def list_candidates(row: Row, s: w.Summaries, floor: int) -> int:
    """List every token from `floor` up, reading only the groups that hold one."""
    least = threshold(floor)
    for first in strided(4 * w.thread_id(), s.groups, 4 * THREADS):
        a, b, c, d = four_groups(s, first)
        live = i64(a >= least) | i64(b >= least) << 1 | i64(c >= least) << 2 | i64(d >= least) << 3
        slot = w.count_up(w.LIVE, i64(count_bits(live))) if live else i64(0)
        for j in range(4):
            if live >> j & 1 and slot < w.MAX_LIVE_GROUPS:
                shared_view(w.LIVE_GROUPS, np.uint16)[slot] = first + j
            slot += live >> j & 1
    w.barrier()
    packs = w.counted(w.LIVE) * _PACKS_A_GROUP
    if packs > w.MAX_LIVE_GROUPS * _PACKS_A_GROUP:
        if w.thread_id() == 0:
            w.count_up(w.MEMBERS, w.TOO_MANY)
    elif packs > THREADS:
        for i in strided(w.thread_id(), packs, 4 * THREADS):
            a, b = _live_pack(i, packs), _live_pack(i + THREADS, packs)
            starts = a, b, _live_pack(i + 2 * THREADS, packs), _live_pack(i + 3 * THREADS, packs)
            add_candidates(row, reaching(load_packs(row, starts), least), starts)
    elif w.thread_id() < packs:
        at = _live_pack(w.thread_id(), packs)
        add_candidates(row, pack_reaching(load_pack(row, at), least), (at, at, at, at))
    w.barrier()
    return min(w.counted(w.MEMBERS), w.TOO_MANY)
