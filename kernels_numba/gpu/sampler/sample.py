"""From logits to a token and its logprob in one launch. A cluster of blocks takes each output."""

from typing import Any, NamedTuple

import numpy as np

from kernels_numba.gpu.block import WARP, lane_id
from kernels_numba.gpu.primitives import (
    cluster_view,
    pause,
    shared_view,
    stay_a_call,
    strided,
    view,
    wait_for_previous_kernel,
    warp_ballot,
    warp_broadcast,
)
from kernels_numba.gpu.runtime import Real, cuda, device, f32, i64, launch_bounds, u32

from . import workspace as w
from .call import (
    NO_TARGET,
    SIZE,
    Kept,
    Logits,
    Logprobs,
    Parameters,
    Patches,
    Settings,
    column_of_lane,
    fetch,
    fetched_value,
    output_of,
    settings_from,
    uniform,
    write_kept,
    write_logprob,
    write_top,
)
from .cluster import (
    block_in_cluster,
    cluster_index,
    cluster_reclaim,
    cluster_release,
    cluster_release_writes,
    cluster_size,
)
from .collect import open_workspace
from .draw import draw_by_tiles
from .exact import (
    MASKED,
    ONE,
    TOKEN_BITS,
    Scale,
    beside,
    is_finite_key,
    key_of,
    logprob,
    min_p_floor,
    rank_of,
    raw_scale,
    tile_mass,
    token_at,
    value_at,
    value_of,
    weightless_floor,
)
from .filter import Limits, cut_list, cut_row, draw_from_few, shortlist, sort_few
from .greedy import find_best_rank
from .pack import warp_total
from .row import Row, logprob_of, open_row
from .scan import (
    FETCHES_EARLY,
    best_in,
    fetch_own_tile,
    finish_scan,
    raise_to_best,
    scan,
    tile_best,
    weigh_tiles,
    with_patches_nearby,
)
from .variant import EDITED, RESIDENT, THREADS

_SWEEP = -2  # in place of a token


class Results(NamedTuple):
    """Any of these may be 0. Without `tokens`, only the mass of an unfiltered row is found."""

    tokens: int
    ok: int
    kept: int


@device
def _output() -> int:
    """Quicker to read than to work out again."""
    return shared_view(w.NOTES, np.int64)[w.OUTPUT]


@device
def _sweep_and_draw(row: Row) -> Any:
    """The whole cluster does this, once the first block has said what the others cannot know."""
    stay_a_call()  # so that the other paths do not spill for its sake
    s, notes = w.summaries(row.vocab), shared_view(w.NOTES, np.int64)
    f, scale = w.settings(), beside(w.scale(), value_of(notes[w.ROW_BEST]))
    limits = Limits(notes[w.FLOOR], notes[w.LIKELY], notes[w.ROW_MASS])
    cutoff, target = cut_row(row, s, scale, f, limits)
    token = total = i64(0)
    if block_in_cluster() == 0:
        token, total = draw_by_tiles(row, s, scale, cutoff, notes[w.UNIFORM])
    return token, cutoff, total, target, i64(0)


@device
def _call_for_a_sweep(limits: Limits) -> None:
    if w.thread_id() == 0:
        notes = shared_view(w.NOTES, np.int64)
        notes[w.FLOOR], notes[w.LIKELY], notes[w.ROW_MASS] = limits
    elif w.thread_id() < cluster_size():
        cluster_view(w.NOTES, np.int64, w.thread_id())[w.CALLED] = 1
    w.barrier()
    cluster_release_writes()
    cluster_reclaim()


@device
def _wait_for_a_call() -> bool:
    """What the other blocks do after their scan. True if they are to sweep."""
    notes = shared_view(w.NOTES, np.int64)
    cluster_release()
    cluster_reclaim()
    if not warp_ballot(notes[w.CALLED] != 0):
        return False
    if w.ROW_BEST <= w.thread_id() <= w.ROW_MASS:
        notes[w.thread_id()] = cluster_view(w.NOTES, np.int64, 0)[w.thread_id()]
    w.barrier()
    return True


@device
def _write_top_from_few(out: Logprobs, best: Real) -> None:
    """The best tokens of an unedited row head its sorted list. The last warps write them."""
    total = shared_view(w.NOTES, np.int64)[w.RAW_TOTAL]
    for place in strided(THREADS - 1 - w.thread_id(), out.top, THREADS):
        rank = shared_view(w.FEW_RANKS, np.int64)[place]
        value = logprob(value_at(rank), best, f32(1), total)
        write_top(out, _output(), place, token_at(rank), value)


@device
def _choose(row: Row, s: w.Summaries, scale: Scale, f: Settings, out: Logprobs, draws: bool) -> Any:
    """The first block's work on a scanned and sound row. It releases the others, or calls them.

    Returns the token, the cutoff, the total, the target, and whether it wrote the best tokens.
    """
    notes, cutoff, target = shared_view(w.NOTES, np.int64), i64(0), i64(NO_TARGET)
    share = weigh_tiles(s, scale) if f.needs_row_mass else i64(0)
    if f.filtered:
        floor, likely = weightless_floor(scale), min_p_floor(f.min_p, scale.best, f.temperature)
        row_mass = w.block_total(share) if f.needs_row_mass else i64(0)
        # Unless top-p needs the mass of all that top-k keeps, min-p can come first.
        if f.top_p == f32(1) or row_mass or f.min_p_first:
            floor = max(floor, likely)
        n, floor = shortlist(row, s, scale, f, Limits(floor, likely, row_mass))
        limits = Limits(floor, likely, row_mass)
        if n == w.TOO_MANY:
            _call_for_a_sweep(limits)
            return i64(_SWEEP), cutoff, i64(0), target, i64(0)
        cluster_release()
        if n <= w.FEW:
            sort_few(n, scale)
            has_top = not EDITED and out.raw != 0 and out.top <= n
            if has_top:
                _write_top_from_few(out, scale.best)
            token, cutoff, total, target = draw_from_few(n, f, limits, notes[w.UNIFORM])
            return token, cutoff, total, target, i64(has_top)
        cutoff, target = cut_list(s, n, scale, f, limits)
    else:
        cluster_release()
    if not draws:
        return i64(0), cutoff, w.block_total(share), target, i64(0)
    if f.greedy:
        # The draw at u = 0 from the best logit's ties.
        cutoff = key_of(scale.best) << TOKEN_BITS
        for tile in strided(w.thread_id(), s.tiles, THREADS):
            shared_view(s.tile_mass, np.int64)[tile] = tile_best(s, tile) == key_of(scale.best)
    token, total = draw_by_tiles(row, s, scale, cutoff, notes[w.UNIFORM])
    if f.greedy:
        cutoff, total = rank_of(scale.best, token), i64(ONE)
    return token, cutoff, total, target, i64(0)


@device
def _weigh_raw_row(s: w.Summaries, found: int) -> None:
    """The last warps do it, while the first weigh the other findings."""
    for first in strided(THREADS - WARP - s.first_tile * WARP, s.tiles, THREADS):
        tile, best = min(first + lane_id(), s.tiles - 1), shared_view(w.NOTES, np.int64)[w.RAW_BEST]
        mass = i64(0)
        if tile == first + lane_id() and is_finite_key(best):
            total = shared_view(found, np.int64)[2 * tile]
            mass = tile_mass(raw_scale(value_of(best)), total, value_of(best_in(found, tile)))
        mass = warp_total(mass)
        if lane_id() == 0:
            w.atomic_add_wide(w.NOTES + 8 * w.RAW_TOTAL, mass)


@device
def _scan_and_draw(
    row: Row, nearby: Row, s: w.Summaries, f: Settings, out: Logprobs, draws: bool, first: Any
) -> Any:
    """The token, and what is kept. Only the first thread of the first block gets them."""
    notes, scale = shared_view(w.NOTES, np.int64), w.scale()
    is_scaled = warp_ballot(f.temperature != f32(1)) != 0
    # At temperature 1, an unedited row's sums are its raw sums.
    raw_sums = out.raw != 0 and (EDITED or not f.needs_row_mass or is_scaled)
    scan(nearby, s, scale, f.needs_row_mass, raw_sums, f.filtered, first)
    token, best = i64(-1), i64(0)
    cutoff = total = target = has_top = raw_total = raw_best = i64(0)
    if block_in_cluster():
        if not _wait_for_a_call():
            return token, Kept(cutoff, total, target, best, raw_total, raw_best, has_top)
        token = i64(_SWEEP)
    else:
        listed = s.raw_found if raw_sums else s.found
        if out.raw:
            raise_to_best(w.RAW_BEST, s, listed)
        for tile in strided(w.thread_id(), s.tiles if out.tile_bests else 0, THREADS):
            view(out.tile_bests, np.uint32)[_output() * s.tiles + tile] = best_in(listed, tile)
        best, f = finish_scan(s, f.filtered), w.settings()  # which has left the scan its registers
        if out.raw:
            _weigh_raw_row(s, listed)
        if f.valid and is_finite_key(best):
            near = beside(w.scale(), value_of(best))
            token, cutoff, total, target, has_top = _choose(row, s, near, f, out, draws)
        else:
            cluster_release()
    if warp_ballot(token == _SWEEP):
        cluster_release()
        token, cutoff, total, target, has_top = _sweep_and_draw(row)
    if out.raw and total:
        raw_total, raw_best = notes[w.RAW_TOTAL], notes[w.RAW_BEST]
    cluster_reclaim()
    return token, Kept(cutoff, total, target, best, raw_total, raw_best, has_top)


@launch_bounds(THREADS, RESIDENT)
def sample(
    results: Results,
    logits: Logits,
    parameters: Parameters,
    logprobs: Logprobs,
    wave: int,
    edits: Patches,
) -> None:
    at, s = output_of(logits, cluster_index()), w.summaries(logits.vocab)
    wait_for_previous_kernel()
    if RESIDENT > 1 and cuda.gridDim.x > wave and wave <= 2 * at.number < 2 * wave:
        pause(8000)  # so that the blocks of a multiprocessor do not scan and draw in step

    # One warp works out the settings for all, while the first tiles are on their way.
    is_last_warp, none = warp_ballot(w.thread_id() == THREADS - 1) != 0, i64(0)
    column, fetched = parameters.seed, (u32(0), u32(0), np.uint16(0))
    if is_last_warp:
        column = column_of_lane(parameters)
        fetched = fetch(column, at.request, i64(0))
    row = open_row(logits, edits, at)
    tile = s.first_tile if row.address else s.tiles
    if FETCHES_EARLY:
        first = fetch_own_tile(row, s, tile, False)
    open_workspace()
    if is_last_warp:
        # The shuffle keeps the compiler from waiting for the word before the tile's loads are out.
        word = fetched_value(fetched, i64(warp_broadcast(u32(column.format & SIZE), lane_id())))
        read = settings_from(parameters, column, word, at.place, row.vocab)
        if lane_id() == 0:
            w.write_settings(read)
            shared_view(w.NOTES, np.int64)[w.OUTPUT] = at.number
    nearby = with_patches_nearby(row)
    w.barrier()

    f, token, kept = w.settings(), i64(-1), Kept(none, none, none, none, none, none, none)
    if not FETCHES_EARLY:
        first = fetch_own_tile(row, s, tile, False)
    if warp_ballot(row.address == 0) or (f.greedy and not results.tokens):
        cluster_reclaim()
    elif f.greedy and not (logprobs.drawn or logprobs.raw or logprobs.top):
        rank = find_best_rank(nearby, s, first)
        if f.valid and is_finite_key(rank >> TOKEN_BITS):
            token = token_at(rank)
            kept = Kept(rank, i64(ONE), none, rank >> TOKEN_BITS, none, none, none)
        cluster_reclaim()
    else:
        if w.thread_id() == THREADS - 1 and block_in_cluster() == 0:
            u = none if f.greedy else uniform(f, parameters, at.request, none, parameters.round)
            shared_view(w.NOTES, np.int64)[w.UNIFORM] = u
        token, kept = _scan_and_draw(row, nearby, s, f, logprobs, results.tokens != 0, first)
    if w.thread_id() or block_in_cluster():
        return
    number = _output()
    if results.tokens:
        view(results.tokens, np.int32)[number] = token
    if results.ok:
        view(results.ok, np.uint8)[number] = token >= 0
    if results.kept:
        write_kept(results.kept, number, kept)
    if logprobs.drawn:
        value = logprob_of(row, token, kept, logprobs.raw, f.temperature) if kept.total else MASKED
        write_logprob(logprobs, number, value)
