"""The distribution that `sample` drew from, written out. A warp takes each tile of each output."""

import numpy as np

from kernels_numba.gpu.block import WARP, lane_id, warp_count, warp_id
from kernels_numba.gpu.primitives import view
from kernels_numba.gpu.runtime import cuda, f32, f64, i64, launch_bounds

from .call import Logits, Parameters, Patches, output_of, read_kept, read_settings
from .exact import (
    MASKED,
    ZERO,
    beside,
    key_of,
    rank_of,
    scale_at,
    tile_mass,
    value_of,
    weight,
)
from .pack import tile_sum, warp_total
from .row import (
    TILE,
    load_packs,
    logit,
    open_row,
    starts_in_tile,
)
from .variant import THREADS
from .workspace import warp_max_key


@launch_bounds(THREADS)
def probs(
    logits: Logits, parameters: Parameters, edits: Patches, all_kept: int, outputs: int, out: int
) -> None:
    tiles = (logits.vocab + TILE - 1) // TILE
    job = i64(cuda.blockIdx.x) * warp_count() + warp_id()
    if job >= outputs * tiles:
        return
    at, tile = output_of(logits, job // tiles), job % tiles
    kept, row = read_kept(all_kept, at.number), open_row(logits, edits, at)
    temperature = read_settings(parameters, at, row.vocab).temperature
    scale = beside(scale_at(temperature), value_of(kept.best_key))
    first, end = tile * TILE + lane_id(), min((tile + 1) * TILE, row.vocab)

    share = 1.0
    if kept.total and not kept.cutoff:
        most, total = MASKED, i64(0)
        for token in range(first, end, WARP):
            x = logit(row, token)
            most, total = max(most, x), total + weight(scale, x)
        most, total = value_of(warp_max_key(key_of(most))), warp_total(total)
        if total:
            own = tile_sum(load_packs(row, starts_in_tile(tile)), beside(scale, most))
            share = f64(tile_mass(scale, own, most)) / f64(total)
    for token in range(first, end, WARP):
        probability = ZERO
        if kept.total:
            x = logit(row, token)
            if rank_of(x, token) >= kept.cutoff:
                probability = f32(f64(weight(scale, x)) * share / f64(kept.total))
        view(out, np.float32)[at.number * row.vocab + token] = probability
