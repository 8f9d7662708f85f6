"""The exponential and the logarithm of docs/arithmetic.md."""

from typing import Any

import numpy as np

from kernels_numba.cpu.jit import jit
from kernels_numba.cpu.lanes import first_lane, fma, larger, reinterpret, repeat, where

# For functions that only other kernels call, and that allocate nothing.
helper = jit(no_cpython_wrapper=True, _nrt=False, cache=False)
small_helper = jit(no_cpython_wrapper=True, _nrt=False, cache=False, forceinline=True)

ONE = 1 << 41  # the integer weight of a row's best token
MASKED = np.float32(-np.inf)
LOWEST = np.finfo(np.float32).min
SMALLEST_NORMAL = np.finfo(np.float32).smallest_normal
# The `scale` that says that a row holds probabilities.
FROM_PROBS = np.float32(0)

_LOG2_E = np.float32(np.log2(np.e))
_MAGIC = np.float32(1.5 * 2**23 + 127)
_C1, _C2, _C3, _C4, _C5 = (
    np.float32(float.fromhex(coefficient) * ONE)
    for coefficient in (
        "0x1.62e42ap-1",
        "0x1.ebf9bcp-3",
        "0x1.c6b752p-5",
        "0x1.3cea88p-7",
        "0x1.5bba1ap-10",
    )
)


@small_helper
def flush(x: Any) -> Any:
    """`x`, or +0.0 if it is subnormal or -0.0."""
    return np.float32(0) if abs(x) < SMALLEST_NORMAL else x


@small_helper
def flush_lanes(x: Any) -> Any:
    return where((reinterpret(x, np.int32) & 0x7F800000) == 0, 0, x)


@small_helper
def scale_of(temperature: Any, from_probs: bool) -> Any:
    return FROM_PROBS if from_probs else _LOG2_E / temperature


@small_helper
def weigh(x: Any, reference: Any, scale: Any) -> Any:
    """The weights of a vector of logits or probabilities, before truncation."""
    if scale == FROM_PROBS:
        return larger(x / reference, 2.0**-100) * ONE
    d = larger(x - reference, np.float32(-127) / scale)
    t = fma(d, scale, _MAGIC)
    f = fma(d, scale, _MAGIC - t)
    p = fma(fma(fma(fma(fma(_C5, f, _C4), f, _C3), f, _C2), f, _C1), f, ONE)
    return p * reinterpret(reinterpret(t, np.int32) << 23, np.float32)


@small_helper
def weigh_one(x: Any, reference: Any, scale: Any) -> Any:
    return first_lane(weigh(repeat(x), reference, scale))


@helper
def log(v: float) -> float:
    """The natural logarithm of a positive, normal float64."""
    bits = reinterpret(v, np.int64)
    e = (bits >> 52) - 1023
    g = reinterpret((bits & ((1 << 52) - 1)) | (1023 << 52), np.float64)
    if g > 1.4142135623730951:
        g, e = g * 0.5, e + 1
    z = (g - 1.0) / (g + 1.0)
    h = 1.0 / 15.0
    for n in range(13, 0, -2):
        h = fma(h, z * z, 1.0 / n)
    return fma(np.float64(e), 0.6931471805599453, (z + z) * h)


@helper
def logprob(x: Any, best: Any, temperature: Any, from_probs: bool, total: int) -> Any:
    value, reference = np.float64(flush(x)), np.float64(best)
    gap = log(value / reference) if from_probs else (value - reference) / np.float64(temperature)
    return np.float32(gap - log(total / ONE))


@helper
def min_p_floor(min_p: Any, best: Any, temperature: Any, from_probs: bool) -> Any:
    """The lowest float32 that min-p keeps."""
    if min_p == 0:
        return LOWEST
    if from_probs:
        bound = np.float64(min_p) * np.float64(best)
    else:
        bound = fma(log(np.float64(min_p)), temperature, best)
    floor = np.float32(bound)
    if floor < bound:
        floor = np.nextafter(floor, -MASKED)
    return SMALLEST_NORMAL if 0 < floor < SMALLEST_NORMAL else flush(floor)
