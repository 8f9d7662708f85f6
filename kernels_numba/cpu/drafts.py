"""Accepting a draft with chance min(1, p / q), and drawing from max(p - q, 0).

As in docs/arithmetic.md, P and Q are p and q times 2^60, in float32.
"""

from typing import Any, NamedTuple

import numpy as np

from kernels_numba.cpu.lanes import (
    WIDTH,
    first_lane,
    larger,
    load,
    load_columns,
    multiply_high,
    quarters,
    repeat,
    store,
    to_int64,
    total,
    where,
)
from kernels_numba.cpu.ranking import Candidates
from kernels_numba.cpu.sampling import Kept
from kernels_numba.cpu.scanning import GROUP, Row, count_groups, gather, group_logits
from kernels_numba.cpu.weights import LOWEST, helper, small_helper, weigh

# The generator's rounds for the two draws. `sample` never counts so far.
ACCEPT_ROUND, RESIDUAL_ROUND = 0x80000000, 0x80000001


class Distribution(NamedTuple):
    best: Any
    scale: Any
    factor: Any  # from a weight to 2^60 times a probability


@small_helper
def distribution(best: Any, scale: Any, mass: int) -> Distribution:
    return Distribution(best, scale, np.float32(2.0**60 / np.float64(mass)))


@small_helper
def _chances(x: Any, d: Distribution) -> Any:
    weights = weigh(x, d.best, d.scale)
    return where(weights >= 1, weights, 0) * d.factor


@small_helper
def _excess(x: Any, p: Distribution, y: Any, q: Distribution) -> Any:
    return larger(_chances(x, p) - _chances(y, q), 0)


@helper
def accepts(
    row: Row, c: Candidates, kept: Kept, drafted: Row, q: Distribution, token: int, u: np.uint64
) -> Any:
    is_kept = kept.size == 0
    for i in range(kept.size):
        is_kept |= c.tokens[i] == token
    p = distribution(kept.best, kept.scale, kept.total)
    target = np.float64(first_lane(_chances(repeat(row.logits[token]), p)))
    draft = np.float64(first_lane(_chances(repeat(drafted.logits[token]), q)))
    return is_kept and np.float64(u) * 2.0**-64 * draft < target


@small_helper
def _tile_excess(row: Row, p: Distribution, drafted: Row, q: Distribution, tile: int) -> int:
    """The sum of a tile's truncated packs. Each lane adds up one pack."""
    packs = repeat(np.int64(0))
    for group in range(tile * WIDTH, min((tile + 1) * WIDTH, count_groups(row))):
        x, y = group_logits(row, group), group_logits(drafted, group)
        for i in range(0, GROUP, WIDTH * WIDTH):
            pack = repeat(np.float32(0))
            for at in range(i, i + WIDTH, 4):
                a, b, c, d = quarters(_excess(load_columns(x, at), p, load_columns(y, at), q))
                pack = pack + a + b + c + d
            packs += to_int64(pack)
    return total(packs)


@small_helper
def _list_excess(c: Candidates, n: int, p: Distribution, drafted: Row, q: Distribution) -> None:
    """Put the excess of each candidate in the spare list."""
    for i in range(n):
        c.spare_weights[i] = drafted.logits[c.tokens[i]]
    for i in range(0, n, WIDTH):
        store(c.spare_weights, i, _excess(load(c.values, i), p, load(c.spare_weights, i), q))


@helper
def _walk(c: Candidates, n: int, target: int) -> tuple[Any, int]:
    """The first candidate at which the excess passes `target`, or -1; and the excess so far."""
    earlier, pack, within = 0, -1, np.float32(0)
    for i in range(n):
        if c.tokens[i] // WIDTH != pack:
            earlier, pack, within = earlier + int(within), c.tokens[i] // WIDTH, np.float32(0)
        within += c.spare_weights[i]
        if earlier + int(within) > target:
            return np.int64(c.tokens[i]), earlier + int(within)
    return -1, earlier + int(within)


@helper
def draw_residual(
    row: Row, c: Candidates, kept: Kept, drafted: Row, q: Distribution, u: np.uint64
) -> int:
    """A token from max(p - q, 0), or -1 if that is zero everywhere."""
    p, n = distribution(kept.best, kept.scale, kept.total), kept.size
    if n:
        _list_excess(c, n, p, drafted, q)
        return _walk(c, n, multiply_high(u, _walk(c, n, np.int64(1 << 62))[1]))[0]
    masses, whole = drafted.tile_masses, 0
    for tile in range((count_groups(row) + WIDTH - 1) // WIDTH):
        masses[tile] = _tile_excess(row, p, drafted, q, tile)
        whole += masses[tile]
    if whole == 0:
        return -1
    tile, target = 0, multiply_high(u, whole)
    while target >= masses[tile]:
        tile, target = tile + 1, target - masses[tile]
    n = gather(row, c, LOWEST, tile, tile + 1)
    _list_excess(c, n, p, drafted, q)
    return _walk(c, n, target)[0]
