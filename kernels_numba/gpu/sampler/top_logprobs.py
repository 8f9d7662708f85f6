"""The best tokens and their logprobs, after `sample`. A block takes each output."""

import numpy as np

from kernels_numba.gpu.primitives import shared_view, strided, view, wait_for_previous_kernel
from kernels_numba.gpu.runtime import cuda, device, f32, i64, launch_bounds

from . import workspace as w
from .call import (
    Logits,
    Logprobs,
    Parameters,
    Patches,
    output_of,
    read_kept,
    read_settings,
    write_top,
)
from .collect import open_workspace
from .exact import (
    LOWEST_KEY,
    MASKED,
    TOKEN_BITS,
    Scale,
    beside,
    logprob,
    rank_of,
    scale_at,
    token_at,
    value_at,
    value_of,
    weight,
    weightless_floor,
)
from .listing import list_candidates
from .row import TILE, Row, logit, open_row
from .scan import (
    best_in,
    count_groups,
    count_level,
    fetch_own_tile,
    finish_scan,
    floor_of_groups,
    scan,
    take_tiles_as_groups,
)
from .search import search_row
from .variant import RESIDENT, THREADS


@device
def _count_maxima(row: Row, s: w.Summaries, scale: Scale, tile_bests: int) -> None:
    """For a few tokens, the tiles' maxima give a floor without a scan."""
    if tile_bests:
        for tile in strided(w.thread_id(), s.tiles, THREADS):
            best = i64(view(tile_bests, np.uint32)[tile])
            shared_view(s.found, np.int64)[2 * tile + 1] = best
            count_level(scale, value_of(best))
        w.barrier()
        take_tiles_as_groups(s)
    else:
        no = np.bool_(False)
        scan(row, s, scale, no, no, no, fetch_own_tile(row, s, s.first_tile, False))
        finish_scan(s, True)
        count_groups(s, scale)


@device
def _list_best(row: Row, s: w.Summaries, scale: Scale, floor: int, wanted: int) -> int:
    """List the best `wanted` tokens from `floor` up, and perhaps some more."""
    floor = floor_of_groups(s, scale, floor, wanted)
    n = list_candidates(row, s, floor)
    if n < w.TOO_MANY:
        return n
    cutoff = search_row(row, s, scale, floor, False, wanted, i64(0))
    w.barrier()
    w.clear_census()
    w.barrier()
    for token in strided(w.thread_id(), row.vocab, THREADS):
        if rank_of(value_of(best_in(s.found, token // TILE)), token) >= cutoff:
            rank = rank_of(logit(row, token), token)
            if rank >= cutoff:
                shared_view(w.CANDIDATES, np.int64)[w.count_up(w.MEMBERS, 1)] = rank
    w.barrier()
    return w.counted(w.MEMBERS)


@launch_bounds(THREADS, RESIDENT)
def top_logprobs(
    logits: Logits, parameters: Parameters, edits: Patches, all_kept: int, out: Logprobs
) -> None:
    at, s = output_of(logits, i64(cuda.blockIdx.x)), w.summaries(logits.vocab)
    open_workspace()
    w.barrier()
    wait_for_previous_kernel()
    kept = read_kept(all_kept, at.number)
    if kept.has_top:
        return
    row, n = open_row(logits, edits, at), i64(0)
    temperature = f32(1) if out.raw else read_settings(parameters, at, row.vocab).temperature
    best, total = (kept.raw_best_key, kept.raw_total) if out.raw else (kept.best_key, kept.total)
    scale = beside(scale_at(temperature), value_of(best))
    if kept.total:
        floor = (
            i64(LOWEST_KEY) if out.raw else max(weightless_floor(scale), kept.cutoff >> TOKEN_BITS)
        )
        _count_maxima(row, s, scale, out.tile_bests and out.tile_bests + 4 * at.number * s.tiles)
        n = _list_best(row, s, scale, floor, out.top)

    # What is not shown ranks under all that is, and is written as padding.
    ranks = shared_view(w.CANDIDATES, np.int64)
    for i in strided(w.thread_id(), max(n, out.top), THREADS):
        place, j = i64(0) if i < n else i, 0
        while i < n and j < n and place < out.top:
            for k in range(4):
                place += j + k < n and ranks[j + k] > ranks[i]
            j += 4
        token, value = i64(-1), MASKED
        if i < n and (out.raw or (ranks[i] >= kept.cutoff and weight(scale, value_at(ranks[i])))):
            token = token_at(ranks[i])
            value = logprob(value_at(ranks[i]), scale.best, temperature, total)
        if place < out.top:
            write_top(out, at.number, place, token, value)
