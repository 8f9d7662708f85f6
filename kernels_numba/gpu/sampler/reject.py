"""The pivot rejection sampler, a block for each output. Its fallback is the token of `sample`."""

import numpy as np

from kernels_numba.gpu.block import WARP, lane_id, warp_id
from kernels_numba.gpu.primitives import shared_view, view
from kernels_numba.gpu.runtime import Real, cuda, device, f32, f64, i64, launch_bounds

from . import workspace as w
from .call import (
    Logits,
    Logprobs,
    Parameters,
    Patches,
    Settings,
    output_of,
    read_kept,
    read_settings,
    uniform,
    write_logprob,
)
from .draw import draw_by_tiles
from .exact import (
    LOWEST_KEY,
    TOKEN_BITS,
    Scale,
    beside,
    flush,
    key_of,
    min_p_floor,
    rank_of,
    scale_at,
    value_of,
    weight,
)
from .pack import warp_total
from .row import TILE, Row, logit, logprob_of, open_row
from .variant import THREADS


@device
def _weigh_from(row: Row, s: w.Summaries, scale: Scale, cutoff: int) -> tuple[int, int]:
    """Count and weigh the ranks from `cutoff` up, and leave each tile's weight in `tile_mass`."""
    count, mass = i64(0), i64(0)
    for tile in range(warp_id(), s.tiles, w.WARPS):
        of_tile = i64(0)
        for token in range(tile * TILE + lane_id(), min((tile + 1) * TILE, row.vocab), WARP):
            x = logit(row, token)
            if rank_of(x, token) >= cutoff:
                count, of_tile = count + 1, of_tile + weight(scale, x)
        mass, of_tile = mass + of_tile, warp_total(of_tile)
        if lane_id() == 0:
            shared_view(s.tile_mass, np.int64)[tile] = of_tile
    return w.block_total(count), w.block_total(mass)


@device
def _excludes(ahead: tuple[int, int], x: Real, f: Settings, target: int, floor: int) -> bool:
    return 0 < f.top_k <= ahead[0] or ahead[1] >= target or key_of(x) < floor


@launch_bounds(THREADS)
def reject(
    logits: Logits,
    parameters: Parameters,
    edits: Patches,
    all_kept: int,
    max_rounds: int,
    tokens: int,
    rounds: int,
    logprobs: Logprobs,
) -> None:
    at, s = output_of(logits, i64(cuda.blockIdx.x)), w.summaries(logits.vocab)
    kept, row = read_kept(all_kept, at.number), open_row(logits, edits, at)
    f = read_settings(parameters, at, row.vocab)
    if w.thread_id() == 0:
        view(rounds, np.int32)[at.number] = max_rounds + 1 if kept.total and not f.greedy else 0
    if not kept.total or f.greedy:
        return

    scale = beside(scale_at(f.temperature), value_of(kept.best_key))
    floor, high = min_p_floor(f.min_p, scale.best, f.temperature), scale.best
    cutoff = i64(LOWEST_KEY << TOKEN_BITS)
    for number in range(1, max_rounds + 1):
        _weigh_from(row, s, scale, cutoff)
        u = uniform(f, parameters, at.request, i64(0), i64(number))
        token, _ = draw_by_tiles(row, s, scale, cutoff, u)
        x = flush(logit(row, token))
        cutoff = rank_of(x, token) + 1
        if not _excludes(_weigh_from(row, s, scale, cutoff), x, f, kept.target, floor):
            if w.thread_id() == 0:
                view(tokens, np.int32)[at.number] = token
                view(rounds, np.int32)[at.number] = number
                if logprobs.drawn:
                    value = logprob_of(row, token, kept, logprobs.raw, f.temperature)
                    write_logprob(logprobs, at.number, value)
            return
        pivot = flush(f32((f64(x) + f64(high)) * 0.5))
        over = (key_of(pivot) + 1) << TOKEN_BITS
        if _excludes(_weigh_from(row, s, scale, over), pivot, f, kept.target, floor):
            cutoff = over
        else:
            high = pivot
