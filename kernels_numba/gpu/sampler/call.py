"""The arguments of the sampler's kernels, as testbed/backends/gpu_arguments.py packs them.

kernels_cupy/sampler/call.cuh says what each field means.
"""

from typing import Any, NamedTuple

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
from kernels_numba.gpu.runtime import Real, device, f32, i64, u32, u64

from .exact import WORD, ZERO, flush, philox_uniform

SIZE, BFLOAT = 15, 16
_JOINT, _MIN_P_FIRST = 1, 2
_SHARED_SEED, _UNIFORMS = 1, 2
NO_TARGET = (1 << 63) - 1
NODE_BYTES = TILE_NODES_AT = 8
KEPT_BYTES = 56


class Column(NamedTuple):
    word: int
    format: int


class Matrix(NamedTuple):
    first: Column
    item_stride: int
    width: int


class Output(NamedTuple):
    """One draw of a call. A request has one, or with k drafts one for each of k + 1 places."""

    number: int
    request: int
    place: int


class Logits(NamedTuple):
    address: int
    row_stride: int
    place_stride: int
    item_stride: int
    rows: int
    places: int
    vocab: int
    indices: Column
    draft_len: Column


class Patches(NamedTuple):
    address: int
    stride: int
    allowed: Matrix
    allowed_place_stride: int


class Parameters(NamedTuple):
    seed: Column
    position: Column
    temperature: Column
    top_k: Column
    top_p: Column
    min_p: Column
    order: int
    randomness: int
    round: int


class Settings(NamedTuple):
    temperature: Real
    top_p: Real
    min_p: Real
    top_k: int
    greedy: bool
    filtered: bool
    needs_row_mass: bool
    min_p_first: bool
    valid: bool
    seed: int
    position: int


class Kept(NamedTuple):
    cutoff: int
    total: int
    target: int
    best_key: int
    raw_total: int
    raw_best_key: int
    has_top: int


class Logprobs(NamedTuple):
    drawn: int
    raw: int
    earlier: Column
    cumulative: int
    top: int
    top_tokens: int
    top_values: int
    tile_bests: int


@device
def address_in(column: Column, request: int) -> int:
    return column.word + request * (column.format >> 8)


@device
def fetch(column: Column, request: int, offset: int) -> Any:
    """A load is waited for where its value is taken, so other loads can go out between the two."""
    at, size = address_in(column, request) + offset, column.format & SIZE
    low = view(at, np.uint32)[0] if size >= 4 else u32(column.word & WORD)
    high = view(at, np.uint32)[1] if size == 8 else u32(column.word >> 32 & WORD)
    return low, high, view(at, np.uint16)[0] if size == 2 else np.uint16(0)


@device
def fetched_value(fetched: Any, size: int) -> int:
    low, high, half = fetched
    return (
        i64(half) if size == 2 else i64(np.int32(low)) if size == 4 else i64(high) << 32 | i64(low)
    )


@device
def integer_at(column: Column, request: int, offset: int) -> int:
    return fetched_value(fetch(column, request, offset), column.format & SIZE)


@device
def as_real(column: Column, bits: int) -> Real:
    size, wide = column.format & SIZE, f32(float64_from_bits(bits))
    half = float32_from_bits(bits << 16) if column.format & BFLOAT else float32_from_half_bits(bits)
    return wide if size == 8 else half if size == 2 else float32_from_bits(bits)


@device
def real_at(column: Column, request: int, offset: int) -> Real:
    return as_real(column, integer_at(column, request, offset))


@device
def item_of(matrix: Matrix, request: int, i: int) -> int:
    return integer_at(matrix.first, request, i * matrix.item_stride)


@device
def real_of_lane(real: Real, lane: int) -> Real:
    return float32_from_bits(warp_broadcast(float_bits(real), lane))


@device
def output_of(logits: Logits, number: int) -> Output:
    request = i64(u32(u32(number) // u32(logits.places))) if logits.places > 1 else i64(number)
    return Output(i64(number), request, number - request * logits.places)


@device
def address_of(logits: Logits, at: Output) -> int:
    """0 if the index is out of range, or the place lies past the request's drafts."""
    source = at.request
    if logits.indices.format or at.place:
        source = integer_at(logits.indices, source, i64(0)) if logits.indices.format else source
        drafts = integer_at(logits.draft_len, at.request, i64(0))
        if not 0 <= source < logits.rows or at.place > drafts:
            return i64(0)
    return logits.address + source * logits.row_stride + at.place * logits.place_stride


@device
def column_of_lane(p: Parameters) -> Column:
    """A lane reads each column, so that all of them cost the time of one load."""
    lane = lane_id()
    mine = p.position if lane == 1 else p.temperature if lane == 2 else p.seed
    return p.top_k if lane == 3 else p.top_p if lane == 4 else p.min_p if lane == 5 else mine


@device
def read_settings(p: Parameters, at: Output, vocab: int) -> Settings:
    mine = column_of_lane(p)
    return settings_from(p, mine, integer_at(mine, at.request, i64(0)), at.place, vocab)


@device
def settings_from(p: Parameters, mine: Column, word: int, place: int, vocab: int) -> Settings:
    real = as_real(mine, word)
    t, top_p, min_p = real_of_lane(real, 2), real_of_lane(real, 4), flush(real_of_lane(real, 5))
    seed, first, k = warp_broadcast(word, 0), warp_broadcast(word, 1), warp_broadcast(word, 3)

    position, u = i64(u64(first) + u64(place)), float64_from_bits(seed)
    valid = ZERO <= t <= f32(1e6) and ZERO <= top_p <= f32(1) and ZERO <= min_p <= f32(1)
    valid = valid and k >= -1 and first | position >= 0
    valid = valid and (p.randomness != _UNIFORMS or 0.0 <= u < 1.0)
    greedy, use_p, top_k = t < f32(1e-6), top_p < f32(1), k if 0 < k < vocab else i64(0)
    filtered = not greedy and (top_k > 0 or use_p or min_p > ZERO)
    min_p_first = p.order == _MIN_P_FIRST and min_p > ZERO
    of_row = use_p and (p.order == _JOINT or top_k == 0) and not min_p_first
    needs_row_mass, t = not greedy and (not filtered or of_row), f32(1) if greedy else t
    return Settings(
        t, top_p, min_p, top_k, greedy, filtered, needs_row_mass, min_p_first, valid, seed, position
    )


@device
def uniform(f: Settings, p: Parameters, request: int, ahead: int, round_number: int) -> int:
    """u times 2^64, as the bits of an int64, for the position so far `ahead` of that in `f`."""
    if p.randomness == _UNIFORMS:
        return i64(u64(float64_from_bits(f.seed) * 2.0**64))
    stream = request if p.randomness == _SHARED_SEED else i64(0)
    return philox_uniform(f.seed, i64(u64(f.position) + u64(ahead)), stream, round_number)


@device
def read_kept(address: int, number: int) -> Kept:
    words = view(address + KEPT_BYTES * number, np.int64)
    return Kept(words[0], words[1], words[2], words[3], words[4], words[5], words[6])


@device
def write_kept(address: int, number: int, kept: Kept) -> None:
    words = view(address + KEPT_BYTES * number, np.int64)
    words[0], words[1], words[2], words[3], words[4], words[5], words[6] = kept


@device
def write_logprob(out: Logprobs, number: int, value: Real) -> None:
    view(out.drawn, np.float32)[number] = value
    if out.cumulative:
        earlier = flush(real_at(out.earlier, number, i64(0)))
        view(out.cumulative, np.float32)[number] = earlier + value


@device
def write_top(out: Logprobs, number: int, place: int, token: int, value: Real) -> None:
    view(out.top_tokens, np.int32)[number * out.top + place] = token
    view(out.top_values, np.float32)[number * out.top + place] = value
