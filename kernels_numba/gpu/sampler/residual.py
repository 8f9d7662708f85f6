"""The target's and the drafter's distributions at one place, and a draw from max(p - q, 0)."""

from typing import Any, NamedTuple

import numpy as np

from kernels_numba.gpu.block import WARP, lane_id
from kernels_numba.gpu.primitives import (
    count_bits,
    divide,
    float32_from_bits,
    float32_from_half_bits,
    load_16_bytes,
    multiply,
    multiply_high,
    prefetch,
    shared_view,
    strided,
    warp_ballot,
)
from kernels_numba.gpu.runtime import Real, device, f32, f64, i64

from . import workspace as w
from .call import BFLOAT, SIZE, Column, Kept, address_in, real_at
from .cluster import block_in_cluster, cluster_reclaim, cluster_release
from .collect import collect
from .exact import (
    MASKED,
    MAX_VOCAB,
    TOKEN_BITS,
    ZERO,
    Scale,
    beside,
    key_of,
    rank_of,
    real_weight,
    scale_at,
    value_of,
)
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
def _judged(place: int) -> Any:
    at = w.CANDIDATES + 128 * (place & (WARP - 1))
    return shared_view(at, np.int64), shared_view(at + 80, np.float32)


@device
def store_distributions(d: Distributions, place: int) -> None:
    """For the whole block, since they take hundreds of instructions to work out."""
    words, reals = _judged(place)
    words[0], words[1], words[2], words[3], words[4], words[5] = d.row
    words[6], words[7], words[8], words[9] = d.draft.word, d.draft.format, d.aligned, d.cutoff
    reals[0], reals[1], reals[2] = d.scale
    reals[3], reals[4], reals[5] = d.draft_scale.best, d.share, d.draft_share


@device
def load_distributions(place: int) -> Distributions:
    words, reals = _judged(place)
    vocab = words[2] & (2 * MAX_VOCAB - 1)  # which lets the compiler keep it in 32 bits
    row = Row(words[0], words[1], vocab, words[3], words[4], words[5])
    draft, scale = Column(words[6], words[7]), Scale(reals[0], reals[1], reals[2])
    draft_scale = beside(scale, reals[3])
    return Distributions(row, draft, words[8], scale, draft_scale, words[9], reals[4], reals[5])


@device
def if_kept(d: Distributions, x: Real, token: int) -> Real:
    return x if rank_of(x, token) >= d.cutoff else MASKED


@device
def p_of(d: Distributions, kept_logit: Real) -> Real:
    """A probability times 2^60."""
    weight = real_weight(d.scale, kept_logit)
    return multiply(weight, d.share) if weight >= f32(1) else ZERO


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
def _weigh_residual(d: Distributions, x: Pack, at: int, sums_at: int) -> int:
    """The mass of the pack at `at`. Its running sum goes to that offset, if that is not 0."""
    if at >= d.row.vocab:
        return i64(0)
    if d.cutoff:
        if key_of(pack_max(x)) < d.cutoff >> TOKEN_BITS:
            return i64(0)
        x = (
            if_kept(d, x[0], at), if_kept(d, x[1], at + 1),
            if_kept(d, x[2], at + 2), if_kept(d, x[3], at + 3),
            if_kept(d, x[4], at + 4), if_kept(d, x[5], at + 5),
            if_kept(d, x[6], at + 6), if_kept(d, x[7], at + 7),
        )  # fmt: skip
    total, drafted = ZERO, _read_drafted(d, at)
    for i in range(PACK):
        total += max(p_of(d, x[i]) - q_of(d, drafted[i]), ZERO)
        if sums_at:
            shared_view(sums_at, np.float32)[i] = total
    return i64(total)


@device
def _draw_in_tile(d: Distributions, tile: int, target: int) -> int:
    packs = shared_view(w.LEVEL_COUNTS, np.int64)
    for i in strided(w.thread_id(), _PACKS, THREADS):
        first = tile * TILE + i * PACK
        if first < d.row.vocab:
            prefetch(address_in(d.draft, first))
        packs[i] = _weigh_residual(d, load_pack(d.row, first), first, w.CANDIDATES + 4 * PACK * i)
    w.barrier()
    i, before = w.exceeds(packs, w.running_sum(packs, _PACKS, _PACKS), target)
    through = shared_view(w.CANDIDATES, np.float32)[i * PACK + (lane_id() & (PACK - 1))]
    passed = i64(warp_ballot(i64(through) <= target - before)) & 0xFF
    return tile * TILE + i * PACK + i64(count_bits(passed))


@device
def draw_from_residual(d: Distributions) -> int:
    """The token, in the first block; -1 if the residual has no mass."""
    s, none, token = w.summaries(d.row.vocab), i64(0), i64(-1)
    for tile in strided(s.first_tile, s.own_end, w.WARPS):
        ahead, at = tile * TILE + lane_id() * GROUP, starts_in_tile(tile)
        if d.cutoff == 0 and ahead < d.row.vocab:
            prefetch(address_in(d.draft, ahead))
        x = load_packs(d.row, at)
        mass = _weigh_residual(d, x[0], at[0], none) + _weigh_residual(d, x[1], at[1], none)
        mass += _weigh_residual(d, x[2], at[2], none) + _weigh_residual(d, x[3], at[3], none)
        mass = warp_total(mass)
        if lane_id() == 0:
            found = shared_view(s.found + 16 * tile, np.int64)
            found[0], found[1] = mass, 0
    collect(s.own_start, s.own_end, s.tiles, ((s.found, i64(16)),))
    cluster_release()
    if block_in_cluster() == 0:
        finish_scan(s, False)
        masses, u = shared_view(s.tile_mass, np.int64), shared_view(w.NOTES, np.int64)[w.UNIFORM]
        tiles = w.running_sum(masses, s.tiles, w.MAX_TILES)
        if tiles.total:
            target = i64(multiply_high(u, tiles.total))
            tile, before = w.exceeds(masses, tiles, target)
            token = _draw_in_tile(d, tile, target - before)
    cluster_reclaim()
    return token
