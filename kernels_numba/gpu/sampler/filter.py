"""From a scanned row with a filter on to its token, by the cheapest of three paths."""

from typing import Any, NamedTuple

import numpy as np

from kernels_numba.gpu.block import WARP, lane_id, warp_id
from kernels_numba.gpu.primitives import (
    multiply_high,
    shared_view,
    strided,
    warp_broadcast,
    warp_inclusive_sum,
    warp_sum,
)
from kernels_numba.gpu.runtime import device, f32, i64, u32

from . import workspace as w
from .call import NO_TARGET, Settings
from .exact import (
    LAST_TOKEN,
    LOWEST_KEY,
    MAX_VOCAB,
    ONE,
    TOKEN_BITS,
    Scale,
    key_of,
    token_at,
    top_p_target,
    value_at,
    weight,
)
from .listing import list_candidates
from .row import Row
from .scan import count_groups, floor_of_groups
from .search import search_row, total_tile_mass
from .select import (
    add_to_tiles,
    candidate_mass,
    quad_sum,
    select_rank,
    value_at_level,
)
from .variant import THREADS

TOP_K, TOP_P, MIN_P = range(3)


class Limits(NamedTuple):
    floor: int  # no token under it matters
    likely: int  # min-p's floor
    row_mass: int  # 0 unless top-p is a share of the whole row


@device
def _target(f: Settings, limits: Limits, top_k_mass: int) -> int:
    if f.top_p == f32(1):
        return i64(NO_TARGET)
    return top_p_target(f.top_p, limits.row_mass if limits.row_mass else top_k_mass)


@device
def _guess_nucleus(scale: Scale, row_mass: int, target: int) -> int:
    """How many groups to try first. It decides speed alone."""
    spread = min(f32(row_mass) * f32(1 / ONE), f32(4))
    cube = spread * spread * spread
    by_spread = max(i64(cube * cube * spread), 48)
    if by_spread < w.FEW // 2:
        return by_spread
    # Weigh the groups' maxima, with their count in the low bits.
    counts, maxima = shared_view(w.LEVEL_COUNTS, np.uint32), shared_view(w.CANDIDATES, np.int64)
    for j in range(w.LEVELS_A_THREAD):
        level = w.thread_id() * w.LEVELS_A_THREAD + j
        each = weight(scale, value_at_level(scale, f32(level))) >> 12 << 16 | 1
        maxima[level] = i64(counts[level]) * each
    sums, goal = (
        w.running_sum(maxima, w.LEVELS, w.LEVELS),
        (target + ((row_mass - target) >> 3)) >> 12,
    )
    if goal >= sums.total >> 16:
        w.barrier()
        return by_spread
    level, before = w.exceeds(maxima, sums, goal << 16)
    return (before & 0xFFFF) + i64(counts[level])


@device
def shortlist(row: Row, s: w.Summaries, scale: Scale, f: Settings, limits: Limits) -> Any:
    """List a superset of the kept tokens. Returns their number or TOO_MANY, and the new floor."""
    nucleus, small = limits.row_mass != 0 and not f.top_k, row.vocab <= w.MAX_CANDIDATES
    if nucleus and not small and limits.row_mass > 256 * ONE and limits.likely == LOWEST_KEY:
        return i64(w.TOO_MANY), limits.floor
    widest = i64(w.TOO_MANY) if small else min(w.MAX_LIVE_GROUPS * 7 // 8, s.groups >> 1)
    count_groups(s, scale)
    wanted = f.top_k if f.top_k else i64(MAX_VOCAB)
    if nucleus:
        wanted = min(_guess_nucleus(scale, limits.row_mass, _target(f, limits, i64(0))), widest)
    while True:
        floor = floor_of_groups(s, scale, limits.floor, wanted)
        n = list_candidates(row, s, floor)
        if not nucleus or floor == limits.floor:
            return n, floor
        if n < w.TOO_MANY and candidate_mass(n, scale, i64(0)) >= _target(f, limits, i64(0)):
            return n, floor
        if n == w.TOO_MANY or wanted == widest:
            return i64(w.TOO_MANY), limits.floor
        wanted = min(wanted * 8, widest)
        w.clear_census()
        w.barrier()


@device
def sort_few(n: int, scale: Scale) -> None:
    """Four lanes count how many candidates come before each one, by rank and by token."""
    candidates = shared_view(w.CANDIDATES, np.int64)
    for first in strided(warp_id() * 8, n, w.WARPS * 8):
        i = min(first + (lane_id() >> 2), n - 1)
        rank, places = candidates[i], i64(0)
        for j in strided(lane_id() & 3, n, 4):
            earlier = candidates[j] & LAST_TOKEN > rank & LAST_TOKEN
            places += i64(candidates[j] > rank) + (w.FEW if earlier else 0)
        places = i64(u32(quad_sum(u32(places))))
        if lane_id() == (i - first) * 4:
            place = places & (w.FEW - 1)
            shared_view(w.FEW_RANKS, np.int64)[place] = rank
            shared_view(w.FEW_MEASURES, np.int64)[place] = weight(scale, value_at(rank))
            shared_view(w.BY_TOKEN, np.uint8)[u32(places) // u32(w.FEW)] = place
    w.barrier()


@device
def _few_weight(i: int, n: int, kept: int, by_token: bool) -> int:
    place = i64(shared_view(w.BY_TOKEN, np.uint8)[i]) if by_token and i < n else i
    return shared_view(w.FEW_MEASURES, np.int64)[place] if i < n and place < kept else i64(0)


@device
def _few_sums(n: int, kept: int, by_token: bool) -> Any:
    """The running sums before each of a lane's four places and after the last, and the total."""
    i = i64(lane_id() * 4)
    a, b = _few_weight(i, n, kept, by_token), _few_weight(i + 1, n, kept, by_token)
    c, d = _few_weight(i + 2, n, kept, by_token), _few_weight(i + 3, n, kept, by_token)
    after = warp_inclusive_sum(a + b + c + d)
    before = after - (a + b + c + d)
    return (before, before + a, before + a + b, after - d, after), warp_broadcast(after, WARP - 1)


@device
def draw_from_few(n: int, f: Settings, limits: Limits, u: int) -> Any:
    """The token, the cutoff, the total and the target. Only the first warp gets them."""
    if warp_broadcast(u32(warp_id()), 0):
        return i64(0), i64(0), i64(0), i64(0)
    ranks, top = shared_view(w.FEW_RANKS, np.int64), min(f.top_k, n) if f.top_k else n
    sums, total = _few_sums(n, top, False)
    target, kept, passed = _target(f, limits, total), 0, 0
    for j in range(4):
        i = lane_id() * 4 + j
        kept += i < top and sums[j] < target and ranks[i] >> TOKEN_BITS >= limits.likely
    kept = i64(warp_sum(u32(kept)))
    sums, total = _few_sums(n, kept, True)
    point = i64(multiply_high(u, total))
    for j in range(4):
        passed += sums[j + 1] <= point
    place = shared_view(w.BY_TOKEN, np.uint8)[warp_sum(u32(passed))]
    return token_at(ranks[place]), ranks[kept - 1], total, target


@device
def cut_list(s: w.Summaries, n: int, scale: Scale, f: Settings, limits: Limits) -> tuple[int, int]:
    """The cutoff and the target, from a list that holds the kept set."""
    cutoff, target = limits.floor << TOKEN_BITS, i64(NO_TARGET)
    for tile in strided(w.thread_id(), s.tiles, THREADS):
        shared_view(s.tile_mass, np.int64)[tile] = 0
    for stage in range(TOP_K if 0 < f.top_k < n else TOP_P, MIN_P if f.top_p < f32(1) else TOP_P):
        if stage == TOP_P:
            mass = candidate_mass(n, scale, cutoff)
            target = _target(f, limits, mass)
            if mass < target:
                break
        goal = target if stage == TOP_P else f.top_k
        cutoff = select_rank(n, stage == TOP_P, goal, scale, limits.floor, key_of(scale.best))
    cutoff = max(cutoff, limits.likely << TOKEN_BITS)
    w.barrier()
    add_to_tiles(s, n, scale, cutoff)
    return cutoff, target


@device
def cut_row(row: Row, s: w.Summaries, scale: Scale, f: Settings, limits: Limits) -> tuple[int, int]:
    """Top-k, top-p and min-p in turn, each only if it keeps less than those before it."""
    cutoff, target = i64(0), i64(NO_TARGET)
    # With top-k off, its pass still weighs what min-p keeps, if top-p is a share of that.
    starts_at_top_k = f.top_k != 0 or (f.top_p < f32(1) and not limits.row_mass)
    for stage in range(TOP_K if starts_at_top_k else TOP_P, MIN_P + 1):
        floor, goal, row_mass = limits.floor, f.top_k if f.top_k else i64(NO_TARGET), i64(0)
        if stage == TOP_P:
            mass = total_tile_mass(s) if starts_at_top_k else i64(NO_TARGET - 1)
            goal = target = _target(f, limits, mass)
            row_mass = limits.row_mass
            if mass < target:
                continue
        elif stage == MIN_P:
            floor, goal = max(floor, limits.likely), i64(NO_TARGET)
            if cutoff >= floor << TOKEN_BITS:
                continue
        cutoff = search_row(row, s, scale, floor, stage == TOP_P, goal, row_mass)
    return cutoff, target
