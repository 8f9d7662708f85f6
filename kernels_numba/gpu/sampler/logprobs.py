"""The logprobs of the drawn token and of the best tokens, after `sample`."""

from typing import NamedTuple

import numpy as np

from kernels_numba.gpu.block import warp_id
from kernels_numba.gpu.primitives import shared_view, strided, view
from kernels_numba.gpu.runtime import device, f32, i64, launch_bounds
from kernels_numba.gpu.sampler import workspace as w
from kernels_numba.gpu.sampler.call import (
    Column,
    Logits,
    Parameters,
    Patches,
    read_kept,
    read_settings,
    real_at,
)
from kernels_numba.gpu.sampler.exact import (
    LOWEST_KEY,
    MASKED,
    Scale,
    beside,
    flush,
    logprob,
    rank_of,
    scale_at,
    token_at,
    value_at,
    value_of,
    weight,
    weightless_floor,
)
from kernels_numba.gpu.sampler.listing import list_candidates
from kernels_numba.gpu.sampler.row import TILE, Row, logit, open_row
from kernels_numba.gpu.sampler.scan import (
    count_groups,
    fetch_own_tile,
    floor_of_groups,
    gather_scan,
    scan,
    tile_best,
    weigh_tiles,
)
from kernels_numba.gpu.sampler.search import search_row
from kernels_numba.gpu.sampler.team import team_line, team_place, team_reclaim, team_release
from kernels_numba.gpu.sampler.variant import THREADS


class Logprobs(NamedTuple):
    raw: int
    drawn: int
    earlier: Column
    cumulative: int
    top: int
    top_tokens: int
    top_values: int


@device
def _list_best(row: Row, s: w.Summaries, scale: Scale, floor: int, wanted: int) -> int:
    """List the best `wanted` tokens from `floor` up, and perhaps some more."""
    count_groups(s, scale)
    floor = floor_of_groups(s, scale, floor, wanted)
    n = list_candidates(row, s, floor, i64(0))
    if n < w.TOO_MANY:
        return n
    cutoff = search_row(row, s, scale, floor, False, wanted, i64(0))
    team_reclaim()
    w.barrier()
    team_release()
    w.clear_census()
    w.barrier()
    for token in strided(w.thread_id(), row.vocab, THREADS):
        if rank_of(value_of(tile_best(s, token // TILE)), token) >= cutoff:
            rank = rank_of(logit(row, token), token)
            if rank >= cutoff:
                shared_view(w.CANDIDATES, np.int64)[w.count_up(w.MEMBERS, 1)] = rank
    w.barrier()
    return w.counted(w.MEMBERS)


@device
def _is_shown(rank: int, cutoff: int, scale: Scale, raw: int) -> bool:
    return raw != 0 or (rank >= cutoff and weight(scale, value_at(rank)) > 0)


@launch_bounds(THREADS)
def logprobs(
    logits: Logits, edits: Patches, parameters: Parameters, tokens: int, kept: int, out: Logprobs
) -> None:
    line, s = team_line(), w.summaries(logits.vocab)
    row = open_row(logits, edits, line)
    cutoff, total, _, best = read_kept(kept, line)
    temperature = f32(1) if out.raw else read_settings(parameters, line, row.vocab).temperature
    scale, n = beside(scale_at(temperature), value_of(best)), i64(0)
    if total and (out.raw or out.top):
        w.clear_levels()
        w.clear_census()
        scan(row, s, scale, out.raw != 0, fetch_own_tile(row, s, s.own_start + warp_id()))
        best = gather_scan(s, out.top != 0)
        scale = beside(scale, value_of(best))
        if out.raw and best:
            total = w.block_total(weigh_tiles(s, scale))
        if out.top:
            n = _list_best(
                row, s, scale, i64(LOWEST_KEY) if out.raw else weightless_floor(scale), out.top
            )
        team_reclaim()
    if team_place():
        return

    if w.thread_id() == 0:
        value = MASKED
        if total:
            x = logit(row, i64(view(tokens, np.int32)[line]))
            value = logprob(x, scale.best, temperature, total)
        view(out.drawn, np.float32)[line] = value
        if out.cumulative:
            view(out.cumulative, np.float32)[line] = (
                flush(real_at(out.earlier, line, i64(0))) + value
            )
    if not out.top:
        return
    top_tokens = view(out.top_tokens + 4 * line * out.top, np.int32)
    top_values = view(out.top_values + 4 * line * out.top, np.float32)
    for i in strided(w.thread_id(), out.top, THREADS):
        top_tokens[i], top_values[i] = -1, MASKED
    w.barrier()
    ranks = shared_view(w.CANDIDATES, np.int64)
    for i in strided(w.thread_id(), n, THREADS):
        place, j = 0 if _is_shown(ranks[i], cutoff, scale, out.raw) else out.top, 0
        while j < n and place < out.top:
            place += ranks[j] > ranks[i] and _is_shown(ranks[j], cutoff, scale, out.raw)
            j += 1
        if place < out.top:
            top_tokens[place] = token_at(ranks[i])
            top_values[place] = logprob(value_at(ranks[i]), scale.best, temperature, total)
