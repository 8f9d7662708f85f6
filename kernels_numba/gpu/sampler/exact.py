"""The arithmetic of docs/arithmetic.md: ranks, weights, the logarithm and Philox."""

import math
from typing import Any, NamedTuple

import numpy as np

from kernels_numba.gpu.primitives import (
    divide,
    float32_from_bits,
    float64_from_bits,
    float_bits,
    fma,
    multiply,
)
from kernels_numba.gpu.runtime import Real, device, f32, f64, i64, u32, u64

from .variant import FROM_PROBS

ONE = 1 << 41
ZERO, MASKED, NAN, SMALLEST_NORMAL = f32(0), f32(-np.inf), f32(np.nan), f32(2.0**-126)
LOWEST_KEY, ZERO_KEY, HIGHEST_KEY, WORD = 0x00800000, 0x80000000, 0xFF7FFFFF, 0xFFFFFFFF
TOKEN_BITS = 21
MAX_VOCAB = 1 << TOKEN_BITS
LAST_TOKEN = MAX_VOCAB - 1

_LOG2_E = f32(1.4426950408889634)
_RAW_LOWEST_GAP = f32(-127) / _LOG2_E
_MAGIC = f32(1.5 * 2**23 + 127)
_C1, _C2, _C3, _C4, _C5 = (
    f32(float.fromhex(text))
    for text in ("1.62e42ap40", "1.ebf9bcp38", "1.c6b752p36", "1.3cea88p34", "1.5bba1ap31")
)


@device
def flush(x: Real) -> Real:
    return ZERO if abs(x) < SMALLEST_NORMAL else x


@device
def key_of(x: Real) -> int:
    bits = i64(float_bits(flush(x)))
    return i64(u32(bits ^ (WORD if bits >= ZERO_KEY else ZERO_KEY)))


@device
def value_of(key: int) -> Real:
    return float32_from_bits(key ^ (ZERO_KEY if key >= ZERO_KEY else WORD))


@device
def is_finite_key(key: int) -> bool:
    return LOWEST_KEY <= key <= HIGHEST_KEY


@device
def rank_of(x: Real, token: int) -> int:
    return key_of(x) << TOKEN_BITS | (LAST_TOKEN - token)


@device
def token_at(rank: int) -> int:
    return LAST_TOKEN - (rank & LAST_TOKEN)


@device
def value_at(rank: int) -> Real:
    return value_of(rank >> TOKEN_BITS)


@device
def threshold(key: int) -> Real:
    """The float t for which `x >= t` says `key_of(x) >= key`."""
    if not -0x800000 <= key - ZERO_KEY < 0x800000:
        return value_of(key)
    return SMALLEST_NORMAL if key > ZERO_KEY else float32_from_bits(0x807FFFFF)


@device
def exact_log(v: Real) -> Real:
    bits = i64(float_bits(v))
    e = (bits >> 52) - 1023
    g = float64_from_bits(bits & ((1 << 52) - 1) | 1023 << 52)
    if g > 1.4142135623730951:
        g, e = multiply(g, 0.5), e + 1
    z, h = divide(g - 1.0, g + 1.0), 1.0 / 15
    for n in range(13, 0, -2):
        h = fma(h, multiply(z, z), 1.0 / n)
    return fma(f64(e), 0.6931471805599453, multiply(z + z, h))


class Scale(NamedTuple):
    best: Real
    per_logit: Real
    lowest_gap: Real


@device
def scale_at(temperature: Real) -> Scale:
    per_logit = divide(_LOG2_E, temperature)
    return Scale(ZERO, per_logit, divide(f32(-127), per_logit))


@device
def beside(scale: Scale, reference: Real) -> Scale:
    return Scale(reference, scale.per_logit, scale.lowest_gap)


@device
def raw_scale(reference: Real) -> Scale:
    return Scale(reference, _LOG2_E, _RAW_LOWEST_GAP)


@device
def gap_to(x: Real, reference: Real) -> Real:
    """The part of a weight that is the same at every temperature."""
    return divide(x, reference) if FROM_PROBS else x - reference


@device
def add_weight(scale: Scale, total: Real, gap: Real) -> Real:
    if FROM_PROBS:
        return fma(max(gap, f32(2.0**-100)), f32(ONE), total)
    d = max(gap, scale.lowest_gap)
    t = fma(d, scale.per_logit, _MAGIC)
    f = fma(d, scale.per_logit, _MAGIC - t)
    p = fma(fma(fma(fma(fma(_C5, f, _C4), f, _C3), f, _C2), f, _C1), f, f32(ONE))
    return fma(p, float32_from_bits(i64(float_bits(t)) << 23), total)


@device
def real_weight(scale: Scale, x: Real) -> Real:
    return add_weight(scale, ZERO, gap_to(x, scale.best))


@device
def weight(scale: Scale, x: Real) -> int:
    return i64(real_weight(scale, x))


@device
def tile_mass(scale: Scale, total: int, tile_best: Real) -> int:
    share = real_weight(scale, tile_best)
    return i64(f64(total) * (f64(share) * 2.0**-41)) if share >= f32(1) else i64(0)


@device
def weightless_floor(scale: Scale) -> int:
    if FROM_PROBS:
        return max(key_of(scale.best * f32(2.0**-43)) - 1, LOWEST_KEY)
    return max(key_of(scale.best + scale.lowest_gap * f32(42.5 / 127)) - 1, LOWEST_KEY)


@device
def min_p_floor(min_p: Real, best: Real, temperature: Real) -> int:
    if min_p == ZERO:
        return i64(LOWEST_KEY)
    if FROM_PROBS:
        bound = multiply(f64(min_p), f64(best))
    else:
        bound = fma(exact_log(f64(min_p)), f64(temperature), f64(best))
    nearest = flush(f32(bound))
    return max(key_of(nearest) + i64(f64(nearest) < bound), LOWEST_KEY)


@device
def top_p_target(top_p: Real, mass: int) -> int:
    return max(i64(math.ceil(f64(flush(top_p)) * f64(mass))), 1)


@device
def logprob(x: Real, best: Real, temperature: Real, total: int) -> Real:
    if FROM_PROBS:
        gap = exact_log(divide(f64(flush(x)), f64(best)))
    else:
        gap = divide(f64(flush(x)) - f64(best), f64(temperature))
    return f32(gap - exact_log(multiply(f64(total), 2.0**-41)))


@device
def philox_uniform(seed: int, position: int, stream: int, round_number: int) -> Any:
    """u times 2^64, as the bits of an int64."""
    # Unsigned, since Numba lets the compiler assume that a signed product does not overflow.
    c0, c1, c2, c3 = u32(position & WORD), u32(position >> 32), u32(stream), u32(round_number)
    k0, k1, low, half = u64(seed & WORD), u64(seed >> 32 & WORD), u64(WORD), u64(32)
    for _ in range(10):
        a, b = u64(c0) * u64(0xD2511F53), u64(c2) * u64(0xCD9E8D57)
        c0, c1 = u32((b >> half ^ u64(c1) ^ k0) & low), u32(b & low)
        c2, c3 = u32((a >> half ^ u64(c3) ^ k1) & low), u32(a & low)
        k0, k1 = k0 + u64(0x9E3779B9), k1 + u64(0xBB67AE85)
    return i64((u64(c0) << half | u64(c1)) >> u64(11) << u64(11))
