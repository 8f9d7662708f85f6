"""The arguments of the sampler's kernels, as testbed/backends/gpu_arguments.py packs them."""

from typing import NamedTuple

import numpy as np

from kernels_numba.gpu.block import lane_id
from kernels_numba.gpu.primitives import (
    float32_from_bits,
    float32_from_half_bits,
    float64_from_bits,
    float_bits,
    view,
    warp_broadcast,
)
from kernels_numba.gpu.runtime import Real, device, f32, i64, u64
from kernels_numba.gpu.sampler.exact import ZERO, flush, philox_uniform

_SIZE, _BFLOAT = 15, 16
SHARED_SEED, UNIFORMS = 1, 2
SPAN = 256
NO_TARGET = (1 << 63) - 1


class Column(NamedTuple):
    word: int
    format: int


class Matrix(NamedTuple):
    first: Column
    item_stride: int
    width: int


class Logits(NamedTuple):
    address: int
    row_stride: int
    item_stride: int
    rows: int
    vocab: int
    indices: Column


class Patches(NamedTuple):
    spans: int
    patches: int
    capacity: int
    allowed: Matrix


class Parameters(NamedTuple):
    seed: Column
    position: Column
    temperature: Column
    top_k: Column
    top_p: Column
    min_p: Column
    joint: int
    randomness: int


class Settings(NamedTuple):
    temperature: Real
    top_p: Real
    min_p: Real
    top_k: int
    greedy: bool
    filtered: bool
    needs_row_mass: bool
    valid: bool
    seed: int
    position: int


class Kept(NamedTuple):
    cutoff: int
    total: int
    target: int
    best_key: int


@device
def integer_at(column: Column, line: int, offset: int) -> int:
    at, size = column.word + line * (column.format >> 8) + offset, column.format & _SIZE
    value = i64(column.word)
    if size == 8:
        value = view(at, np.int64)[0]
    if size == 4:
        value = i64(view(at, np.int32)[0])
    if size == 2:
        value = i64(view(at, np.uint16)[0])
    return value


@device
def _as_real(column: Column, bits: int) -> Real:
    size = column.format & _SIZE
    if size == 8:
        return f32(float64_from_bits(bits))
    if size == 2 and not column.format & _BFLOAT:
        return float32_from_half_bits(bits)
    return float32_from_bits(bits << 16 if size == 2 else bits)


@device
def real_at(column: Column, line: int, offset: int) -> Real:
    return _as_real(column, integer_at(column, line, offset))


@device
def read_settings(p: Parameters, line: int, vocab: int) -> Settings:
    """A lane reads each column, so that all of them cost the time of one load."""
    lane = lane_id()
    mine = p.position if lane == 1 else p.temperature if lane == 2 else p.seed
    mine = p.top_k if lane == 3 else p.top_p if lane == 4 else p.min_p if lane == 5 else mine
    word = integer_at(mine, line, i64(0))
    if lane == 2 or lane == 4 or lane == 5:
        word = i64(float_bits(_as_real(mine, word)))
    seed, position, k = warp_broadcast(word, 0), warp_broadcast(word, 1), warp_broadcast(word, 3)
    t = float32_from_bits(warp_broadcast(word, 2))
    top_p = float32_from_bits(warp_broadcast(word, 4))
    min_p = flush(float32_from_bits(warp_broadcast(word, 5)))

    greedy, use_p, u = t == ZERO, top_p < f32(1), float64_from_bits(seed)
    valid = (greedy or f32(1e-6) <= t <= f32(1e6)) and k >= -1 and position >= 0
    valid = valid and ZERO < top_p <= f32(1) and ZERO <= min_p <= f32(1)
    valid = valid and (p.randomness != UNIFORMS or 0.0 <= u < 1.0)
    top_k = k if 0 < k < vocab else i64(0)
    filtered = not greedy and (top_k > 0 or use_p or min_p > ZERO)
    needs_row_mass = not greedy and (not filtered or (use_p and (p.joint != 0 or top_k == 0)))
    t = t if valid and not greedy else f32(1)
    return Settings(t, top_p, min_p, top_k, greedy, filtered, needs_row_mass, valid, seed, position)


@device
def uniform(f: Settings, p: Parameters, line: int, round_number: int) -> int:
    """u times 2^64, as the bits of an int64."""
    if p.randomness == UNIFORMS:
        return i64(u64(float64_from_bits(f.seed) * 2.0**64))
    stream = line if p.randomness == SHARED_SEED else i64(0)
    return philox_uniform(f.seed, f.position, stream, round_number)


@device
def read_kept(address: int, line: int) -> Kept:
    words = view(address + 32 * line, np.int64)
    return Kept(words[0], words[1], words[2], words[3])
