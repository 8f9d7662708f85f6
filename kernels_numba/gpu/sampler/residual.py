"""The target's and the drafter's distributions at one place, and a draw from max(p - q, 0)."""

from typing import Any, NamedTuple

import numpy as np

from kernels_numba.gpu.block import lane_id
from kernels_numba.gpu.primitives import (
    divide,
    float32_from_bits,
    float32_from_half_bits,
    load_16_bytes,
    multiply,
    multiply_high,
    prefetch,
    shared_view,
    strided,
)
from kernels_numba.gpu.runtime import Real, device, f32, f64, i64

from . import workspace as w
from .call import BFLOAT, SIZE, Column, Kept, address_in, real_at
from .cluster import block_in_cluster, cluster_reclaim, cluster_release
from .collect import collect
from .exact import TOKEN_BITS, ZERO, Scale, beside, key_of, rank_of, real_weight, scale_at, value_of
from .pack import PACK, Pack, as_logit, pack_max, warp_total
from .row import GROUP, TILE, Row, load_pack, load_packs, starts_in_tile
from .scan import finish_scan
from .variant import THREADS

_PACKS = TILE // PACK


class Distributions(NamedTuple):
    row: Row
    draft: Column  # the drafter's logits, by token
    aligned: int
    scale: Scale
    draft_scale: Scale
    cutoff: int
    share: Real
    draft_share: Real


@device
def distributions_of(
    row: Row, draft: Any, aligned: int, temperature: Real, target: Kept, drafted: Kept
) -> Distributions:
    scale = scale_at(temperature)
    return Distributions(
        row,
        Column(draft[0], draft[1]),
        aligned,
        beside(scale, value_of(target.best_key)),
        beside(scale, value_of(drafted.best_key)),
        target.cutoff,
        f32(divide(2.0**60, f64(target.total))),
        f32(divide(2.0**60, f64(drafted.total))),
    )


@device
def p_of(d: Distributions, x: Real, token: int) -> Real:
    """A probability times 2^60."""
    weight = real_weight(d.scale, x)
    kept = d.cutoff == 0 or rank_of(x, token) >= d.cutoff
    return multiply(weight, d.share) if weight >= f32(1) and kept else ZERO


@device
def q_of(d: Distributions, x: Real) -> Real:
    weight = real_weight(d.draft_scale, as_logit(x))
    return multiply(weight, d.draft_share) if weight >= f32(1) else ZERO


@device
def _drafted(d: Distributions, token: int) -> Real:
    return real_at(d.draft, min(token, d.row.vocab - 1), i64(0))


@device
def _two_halves(word: Any, bfloat: bool) -> Any:
    if bfloat:
        return float32_from_bits(i64(word) << 16), float32_from_bits(i64(word) & 0xFFFF0000)
    return float32_from_half_bits(word), float32_from_half_bits(i64(word) >> 16)


@device
def _four_floats(words: Any) -> Any:
    a, b = float32_from_bits(words[0]), float32_from_bits(words[1])
    return a, b, float32_from_bits(words[2]), float32_from_bits(words[3])


@device
def _read_drafted(d: Distributions, at: int) -> Pack:
    if not d.aligned:
        return (
            _drafted(d, at), _drafted(d, at + 1), _drafted(d, at + 2), _drafted(d, at + 3),
            _drafted(d, at + 4), _drafted(d, at + 5), _drafted(d, at + 6), _drafted(d, at + 7),
        )  # fmt: skip
    words, bfloat = load_16_bytes(address_in(d.draft, at)), d.draft.format & BFLOAT != 0
    if d.draft.format & SIZE == 4:
        return _four_floats(words) + _four_floats(load_16_bytes(address_in(d.draft, at + 4)))
    low = _two_halves(words[0], bfloat) + _two_halves(words[1], bfloat)
    return low + _two_halves(words[2], bfloat) + _two_halves(words[3], bfloat)


@device
def _weigh_residual(d: Distributions, x: Pack, at: int, target: int) -> tuple[int, int]:
    """The mass of the pack at `at`, and how many of its tokens do not take it past `target`."""
    total, passed = ZERO, i64(0)
    if at < d.row.vocab and (d.cutoff == 0 or key_of(pack_max(x)) >= d.cutoff >> TOKEN_BITS):
        drafted = _read_drafted(d, at)
        for i in range(PACK):
            total += max(p_of(d, x[i], at + i) - q_of(d, drafted[i]), ZERO)
            passed += i64(total) <= target
    return i64(total), passed


@device
def draw_from_residual(d: Distributions, u: int) -> int:
    """The token, in the first block; -1 if the residual has no mass."""
    s, none, token = w.summaries(d.row.vocab), i64(0), i64(-1)
    for tile in strided(s.first_tile, s.own_end, w.WARPS):
        ahead, at = tile * TILE + lane_id() * GROUP, starts_in_tile(tile)
        if d.cutoff == 0 and ahead < d.row.vocab:
            prefetch(address_in(d.draft, ahead))
        x = load_packs(d.row, at)
        mass = _weigh_residual(d, x[0], at[0], none)[0] + _weigh_residual(d, x[1], at[1], none)[0]
        mass += _weigh_residual(d, x[2], at[2], none)[0] + _weigh_residual(d, x[3], at[3], none)[0]
        mass = warp_total(mass)
        if lane_id() == 0:
            found = shared_view(s.found + 16 * tile, np.int64)
            found[0], found[1] = mass, 0
    collect(s.own_start, s.own_end, s.tiles, ((s.found, i64(16)),))
    cluster_release()
    if block_in_cluster() == 0:
        finish_scan(s, False)
        w.barrier()
        masses, packs = shared_view(s.tile_mass, np.int64), shared_view(w.LEVEL_COUNTS, np.int64)
        tiles = w.running_sum(masses, s.tiles, w.MAX_TILES)
        if tiles.total:
            target = i64(multiply_high(u, tiles.total))
            tile, before = w.exceeds(masses, tiles, target)
            for i in strided(w.thread_id(), _PACKS, THREADS):
                first = tile * TILE + i * PACK
                packs[i] = _weigh_residual(d, load_pack(d.row, first), first, none)[0]
            w.barrier()
            i, earlier = w.exceeds(packs, w.running_sum(packs, _PACKS, _PACKS), target - before)
            token, left = tile * TILE + i * PACK, target - before - earlier
            token += _weigh_residual(d, load_pack(d.row, token), token, left)[1]
    cluster_reclaim()
    return token
