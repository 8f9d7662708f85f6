"""The type, range and shape of each of the sampler's parameters."""

import functools
import math
import numbers
from typing import Any, NamedTuple

import numpy as np

from testbed.core.sampling import Array, PerRow
from testbed.sampling.arrays import HOST, device_of, dtype_name, library_of, to_numbers, to_numpy

DTYPES = ("float32", "float16", "bfloat16")
_FLOAT32_MAX = float(np.finfo(np.float32).max)
_INT64_MAX = (1 << 63) - 1
_DEVICE_DTYPES = {
    "float32": ("float32", "float64", "float16", "bfloat16"),
    "float64": ("float64",),
    "int32": ("int32",),
    "int64": ("int32", "int64"),
    "uint64": ("int32", "int64", "uint64"),
}


class Rule(NamedTuple):
    dtype: str  # what host values are converted to
    low: float
    high: float
    meaning: str
    or_zero: bool = False  # and a positive value under `low` counts as 0


def _positive(meaning: str, or_zero: bool = False) -> Rule:
    return Rule("float32", float(np.float32(1e-6)), 1e6, meaning, or_zero)


_COUNT = Rule("int64", 0, _INT64_MAX, "at least 0 and under 2^63")
_FINITE = Rule("float32", -_FLOAT32_MAX, _FLOAT32_MAX, "finite")
_FINITE_OR_MASKED = Rule("float32", -math.inf, _FLOAT32_MAX, "finite or -inf")
RULES = {
    "temperature": _positive("in [0, 1e6]", or_zero=True),
    "top_k": Rule("int64", -1, math.inf, "at least -1"),
    "top_p": Rule("float32", 0, 1, "in [0, 1]"),
    "min_p": Rule("float32", 0, 1, "in [0, 1]"),
    "seed": Rule("uint64", -(1 << 63), (1 << 64) - 1, "an integer of 64 bits"),
    "position": _COUNT,
    "uniforms": Rule("float64", 0, 1 - 2.0**-53, "in [0, 1)"),
    "cumulative_logprobs": _FINITE_OR_MASKED,
    "logit_bias": _FINITE_OR_MASKED,
    "history_len": _COUNT,
    "prompt_len": _COUNT,
    "repetition_penalty": _positive("in [1e-6, 1e6]"),
    "presence_penalty": _FINITE,
    "frequency_penalty": _FINITE,
    "no_repeat_ngram_size": _COUNT,
    "min_tokens": _COUNT,
    "draft_len": _COUNT,
}


def per_row(name: str, value: Any, rows: int, device: int) -> PerRow:
    """A checked scalar, or one value a row. `device` is the GPU that will run, or HOST."""
    rule, kind = RULES[name], value.__class__
    if kind is int or kind is float:  # the usual values need no array
        if rule.dtype == "float32":
            if rule.low <= value <= rule.high:
                return float(value)
        elif kind is int and max(rule.low, 0) <= value <= min(rule.high, _INT64_MAX):
            return value
    array = checked_array(name, value, rule, device)
    shape = array.shape
    if shape != (rows,):
        if shape:
            raise ValueError(
                f"{name} must be a scalar or have one value for each of the {rows} rows, "
                f"but its shape is {tuple(shape)}"
            )
        if isinstance(array, np.ndarray):
            return array.item()
    return array


def checked_array(name: str, value: Any, rule: Rule, device: int) -> Array:
    """`value` itself if it can stay on the GPU, and else a NumPy array with values in range."""
    if device != HOST and (place := device_of(value)) != HOST:
        if place != device:
            raise ValueError(f"{name} is on GPU {place}, but the call runs on GPU {device}")
        if dtype_name(value.dtype) not in (allowed := _DEVICE_DTYPES[rule.dtype]):
            raise TypeError(f"{name} on a GPU must be {' or '.join(allowed)}, not {value.dtype}")
        return value
    array = host_numbers(name, value, rule.dtype)
    if rule.dtype.startswith("float"):
        with np.errstate(over="ignore"):
            array = array.astype(rule.dtype, copy=False)
    if rule.or_zero:
        array = np.where((array > 0) & (array < rule.low), np.float32(0), array)
    if not _cannot_break(array.dtype, rule):
        valid = (array >= rule.low) & (array <= rule.high)
        require(name, array, valid | (array == 0) if rule.or_zero else valid, rule.meaning)
    if rule.high == math.inf and array.dtype.kind != "i":
        array = np.asarray(np.minimum(array.astype(object), _INT64_MAX))
    elif rule.dtype == "uint64" and array.dtype == object:
        array = np.asarray(array % (1 << 64), object)
    # A long history is not worth widening.
    is_final = array.ndim > 1 and array.dtype == np.int32
    return array if is_final else array.astype(rule.dtype, copy=False)


@functools.lru_cache(256)
def _cannot_break(dtype: np.dtype, rule: Rule) -> bool:
    return dtype.kind == "i" and rule.low <= np.iinfo(dtype).min < np.iinfo(dtype).max <= rule.high


def checked_logits(name: str, logits: Any, device: int) -> tuple[Array, str]:
    """The array as a back end takes it, and the name of its type."""
    if not library_of(logits.__class__):
        raise TypeError(
            f"{name} must be a NumPy or CuPy array or a torch tensor, not {type(logits).__name__}"
        )
    if (dtype := dtype_name(logits.dtype)) not in DTYPES:
        raise TypeError(f"{name} must be float32, float16 or bfloat16, not {dtype}")
    if device == HOST or device_of(logits) == HOST:
        refuse_masked(name, logits)
        logits = to_numpy(logits)
    return logits, dtype


def refuse_masked(name: str, value: Any) -> None:
    if (
        isinstance(value, np.ndarray)
        and value.__class__ is not np.ndarray
        and np.ma.is_masked(value)
    ):
        raise TypeError(
            f"{name} is a masked array: say what its masked entries stand for with .filled(), "
            "such as -inf for a logit"
        )


def require(name: str, values: np.ndarray, valid: Any, meaning: str) -> None:
    if not np.all(valid):
        place = tuple(np.argwhere(~np.asarray(valid, bool))[0]) if values.ndim else ()
        where = f" (row {place[0]})" if place else ""
        raise ValueError(f"{name} must be {meaning}, not {values[place]!s}{where}")


def host_numbers(name: str, value: Any, dtype: str) -> np.ndarray:
    """`value` as a NumPy array of the right kind of number. Very large integers stay objects."""
    wants_float = dtype.startswith("float")
    wanted = "numbers" if wants_float else "integers"
    if library_of(value.__class__):
        refuse_masked(name, value)
        array = to_numbers(value)
        if dtype == "float64" and dtype_name(value.dtype) != dtype:
            raise TypeError(f"{name} must be float64, not {value.dtype}")
        if array.dtype.kind not in ("fiu" if wants_float else "iu"):
            raise TypeError(f"{name} must hold {wanted}, not {value.dtype}")
        return array
    if isinstance(value, list | tuple) and not {int, float}.issuperset(map(type, value)):
        for item in value:
            refuse_masked(name, item)
    array = np.array(value, object)
    for kind in set(map(type, array.flat)):
        if kind is bool or not issubclass(kind, numbers.Real if wants_float else numbers.Integral):
            raise TypeError(f"{name} must hold {wanted}, not {kind.__name__}")
    try:
        return array.astype(np.float64 if wants_float else np.int64)
    except OverflowError:
        if wants_float:
            raise ValueError(f"{name} holds a number too large for a float") from None
        return np.array([int(item) for item in array.flat], object).reshape(array.shape)
