"""The inverse-CDF lookup: first the tile, then the token in it."""

import numpy as np

from kernels_numba.gpu.primitives import multiply_high, shared_view
from kernels_numba.gpu.runtime import device, f64, i64

from . import workspace as w
from .exact import MASKED, Scale, rank_of, weight
from .row import TILE, Row, logit
from .variant import THREADS


@device
def draw_by_tiles(row: Row, s: w.Summaries, scale: Scale, cutoff: int, u: int) -> tuple[int, int]:
    """The token and the total. With no `cutoff`, `tile_mass` holds the tiles' masses."""
    masses, weights = shared_view(s.tile_mass, np.int64), shared_view(w.LEVEL_COUNTS, np.int64)
    w.barrier()
    tiles = w.running_sum(masses, s.tiles, w.MAX_TILES)
    target = i64(multiply_high(u, tiles.total))
    tile, before = w.exceeds(masses, tiles, target)
    for j in range(TILE // THREADS):
        i = w.thread_id() * (TILE // THREADS) + j
        x = logit(row, tile * TILE + i)
        weights[i] = weight(scale, x if rank_of(x, tile * TILE + i) >= cutoff else MASKED)
    tokens = w.running_sum(weights, TILE, TILE)
    target -= before
    if not cutoff:
        target = min(i64(f64(target) * (f64(tokens.total) / f64(masses[tile]))), tokens.total - 1)
    return tile * TILE + w.exceeds(weights, tokens, target)[0], tiles.total
