"""The list of the tokens from a floor up."""

from typing import Any, NamedTuple

import numpy as np

from kernels_numba.gpu.block import WARP, lane_id, warp_id
from kernels_numba.gpu.primitives import (
    cluster_view,
    count_bits,
    highest_bit,
    shared_view,
    strided,
    warp_broadcast,
)
from kernels_numba.gpu.runtime import Real, device, i64, u32
from kernels_numba.gpu.sampler import workspace as w
from kernels_numba.gpu.sampler.exact import (
    MASKED,
    MAX_VOCAB,
    WORD,
    rank_of,
    threshold,
)
from kernels_numba.gpu.sampler.row import (
    PACK,
    Row,
    load_pack,
    load_packs,
    logit,
    pack_reaching,
    reaching,
)
from kernels_numba.gpu.sampler.scan import four_groups
from kernels_numba.gpu.sampler.team import (
    team_place,
    team_publish,
    team_reclaim,
    team_release,
    team_size,
)
from kernels_numba.gpu.sampler.variant import LARGE, THREADS

_PACKS_A_GROUP = w.GROUP_SIZE // PACK


class Census(NamedTuple):
    above: int
    members: int
    lowest: int
    highest: int


@device
def _census_of(place: int) -> Any:
    if place >= team_size():
        return Census(i64(0), i64(0), i64(WORD), i64(0))
    c = cluster_view(w.COUNTERS, np.uint32, place)
    return Census(i64(c[w.ABOVE]), i64(c[w.MEMBERS]), i64(c[w.LOWEST]), i64(c[w.HIGHEST]))


@device
def gather_lists() -> Census:
    """End a pass that has been published. Each block's list gains the others' members."""
    each = _census_of(i64(lane_id()))
    members = w.warp_count_of(each.members)
    for place in strided(warp_id(), team_size() if members <= w.MAX_CANDIDATES else 0, w.WARPS):
        first = w.warp_count_of(
            each.members if lane_id() < place or lane_id() == team_place() else 0
        )
        count = warp_broadcast(each.members, place)
        theirs = cluster_view(w.CANDIDATES, np.int64, place)
        mine, last = shared_view(w.CANDIDATES + 8 * first, np.int64), count - 1
        for i in strided(lane_id(), count if place != team_place() else 0, 2 * WARP):
            j = i + WARP if i + WARP <= last else i  # two loads go out before either is stored
            mine[i], mine[j] = theirs[i], theirs[j]
    w.barrier()
    team_release()
    lowest, highest = w.warp_min_key(each.lowest), w.warp_max_key(each.highest)
    return Census(w.warp_count_of(each.above), members, lowest, highest)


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
def list_candidates(row: Row, s: w.Summaries, floor: int, expected: int) -> int:
    """List every token from `floor` up, reading only the groups that hold one."""
    least = threshold(floor)
    shared = not LARGE and team_size() > 2 and expected > w.FEW
    start, end = (WARP * s.own_start, WARP * s.own_end) if shared else (i64(0), s.groups)
    for first in strided(start + 4 * w.thread_id(), end, 4 * THREADS):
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
    if shared:
        team_reclaim()
        team_publish()
        return min(gather_lists().members, w.TOO_MANY)
    w.barrier()
    return min(w.counted(w.MEMBERS), w.TOO_MANY)
