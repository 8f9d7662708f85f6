"""From logits to a token in one launch. A team of blocks takes each line."""

from typing import Any

import numpy as np

from kernels_numba.gpu.block import warp_id
from kernels_numba.gpu.primitives import (
    pause,
    shared_view,
    stay_a_call,
    strided,
    view,
    wait_for_previous_kernel,
)
from kernels_numba.gpu.runtime import cuda, device, f32, i64, launch_bounds
from kernels_numba.gpu.sampler import workspace as w
from kernels_numba.gpu.sampler.call import (
    NO_TARGET,
    Logits,
    Parameters,
    Patches,
    Settings,
    read_settings,
    uniform,
)
from kernels_numba.gpu.sampler.draw import draw_by_tiles
from kernels_numba.gpu.sampler.exact import (
    HIGHEST_KEY,
    LOWEST_KEY,
    ONE,
    TOKEN_BITS,
    Scale,
    beside,
    key_of,
    min_p_floor,
    rank_of,
    scale_at,
    value_of,
    weightless_floor,
)
from kernels_numba.gpu.sampler.filter import Limits, cut_list, cut_row, draw_from_few, shortlist
from kernels_numba.gpu.sampler.row import Row, open_row
from kernels_numba.gpu.sampler.scan import fetch_own_tile, gather_scan, scan, tile_best, weigh_tiles
from kernels_numba.gpu.sampler.team import team_line, team_place, team_reclaim
from kernels_numba.gpu.sampler.variant import RESIDENT, THREADS


@device
def _sweep_and_draw(row: Row, scale: Scale, f: Settings, limits: Limits) -> Any:
    if RESIDENT > 1:  # so that the other paths do not spill for its sake
        stay_a_call()
    s = w.summaries(row.vocab)
    cutoff, target = cut_row(row, s, scale, f, limits)
    token, total = draw_by_tiles(row, s, scale, cutoff, shared_view(w.NOTES, np.int64)[w.UNIFORM])
    return token, cutoff, total, target


@device
def _choose(row: Row, s: w.Summaries, scale: Scale, f: Settings) -> Any:
    """The token, the cutoff, the total and the target of a row that is scanned and sound."""
    notes, cutoff, target = shared_view(w.NOTES, np.int64), i64(0), i64(NO_TARGET)
    share = weigh_tiles(s, scale) if f.needs_row_mass else i64(0)
    if f.filtered:
        floor, likely = weightless_floor(scale), min_p_floor(f.min_p, scale.best, f.temperature)
        row_mass = w.block_total(share) if f.needs_row_mass else i64(0)
        # Unless top-p needs the mass of all that top-k keeps, min-p can come first.
        if f.top_p == f32(1) or row_mass:
            floor = max(floor, likely)
        n, floor = shortlist(row, s, scale, f, Limits(floor, likely, row_mass))
        limits = Limits(floor, likely, row_mass)
        if n <= w.FEW:
            return draw_from_few(n, scale, f, limits, notes[w.UNIFORM])
        if n == w.TOO_MANY:
            return _sweep_and_draw(row, scale, f, limits)
        cutoff, target = cut_list(s, n, scale, f, limits)
    elif f.greedy:
        # The draw at u = 0 from the best logit's ties.
        cutoff = key_of(scale.best) << TOKEN_BITS
        for tile in strided(w.thread_id(), s.tiles, THREADS):
            shared_view(s.tile_mass, np.int64)[tile] = tile_best(s, tile) == key_of(scale.best)
    token, total = draw_by_tiles(row, s, scale, cutoff, notes[w.UNIFORM])
    if f.greedy:
        return token, rank_of(scale.best, token), i64(ONE), target
    return token, cutoff, total, target


@launch_bounds(THREADS, RESIDENT)
def sample(
    tokens: int,
    ok: int,
    kept: int,
    logits: Logits,
    edits: Patches,
    parameters: Parameters,
    wave: int,
) -> None:
    line, s = team_line(), w.summaries(logits.vocab)
    w.clear_levels()
    w.clear_census()
    wait_for_previous_kernel()
    if RESIDENT > 1 and cuda.gridDim.x > wave and wave <= 2 * line < 2 * wave:
        pause(8000)  # so that the blocks of a multiprocessor do not scan and draw in step
    row = open_row(logits, edits, line)
    if RESIDENT == 1:  # with fewer registers it would spill
        first_tile = fetch_own_tile(row, s, s.own_start + warp_id())
    f = read_settings(parameters, line, row.vocab)
    scale = scale_at(f.temperature)
    token, cutoff, total, target, best = i64(-1), i64(0), i64(0), i64(0), i64(0)
    if row.address and f.valid:
        if w.thread_id() == THREADS - 1:
            u = i64(0) if f.greedy else uniform(f, parameters, line, i64(0))
            shared_view(w.NOTES, np.int64)[w.UNIFORM] = u
        if RESIDENT > 1:
            first_tile = fetch_own_tile(row, s, s.own_start + warp_id())
        scan(row, s, scale, f.needs_row_mass, first_tile)
        best = gather_scan(s, f.filtered)
        if LOWEST_KEY <= best <= HIGHEST_KEY:
            token, cutoff, total, target = _choose(row, s, beside(scale, value_of(best)), f)
        team_reclaim()
    if w.thread_id() == 0 and team_place() == 0:
        view(tokens, np.int32)[line] = token
        if ok:
            view(ok, np.uint8)[line] = token >= 0
        if kept:
            words = view(kept + 32 * line, np.int64)
            words[0], words[1], words[2], words[3] = cutoff, total, target, best
