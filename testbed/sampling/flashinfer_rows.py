"""The functions of `flashinfer.sampling` that return distributions and scores, not tokens.

Each takes its kept set or its normaliser from our sampler, and the rest is array operations.
"""

import math
from typing import Any

import numpy as np

from testbed.core.sampling import Array, PerRow
from testbed.sampling.api import probs as distribution
from testbed.sampling.api import sample
from testbed.sampling.arrays import cast, dtype_name, library_of, like, module_of, numbers_like
from testbed.sampling.parameters import checked_logits

# At this temperature every logit within _FAR of 0 has a weight, so `probs` shows what top-k keeps.
_HOTTEST, _FAR = 1e6, 1e7

# The signatures keep several parameters to a line, so that they can be compared at a glance.
# fmt: off

def softmax(
    logits: Array, temperature: PerRow = None, enable_pdl: bool | None = None, *,
    batch_invariant: bool = False, out_dtype: Any = None, out: Array = None,
) -> Array:
    probs = _nan_if_failed(distribution(_rows(logits), _temperature(temperature)))
    dtype = out_dtype or (logits.dtype if batch_invariant else probs.dtype)
    return into(out, cast(probs, dtype).reshape(logits.shape))


def log_softmax(
    logits: Array, temperature: PerRow = None, *, enable_pdl: bool | None = None,
    batch_invariant: bool = False, out_dtype: Any = None, out: Array = None,
) -> Array:
    logprobs, _ = _scores(_rows(logits), _rows(logits), _temperature(temperature))
    return into(out, cast(logprobs, out_dtype or logprobs.dtype).reshape(logits.shape))


def log_probs(
    logits: Array, token_ids: Array, temperature: PerRow = None, *, return_lse: bool = False,
    enable_pdl: bool | None = None, batch_invariant: bool = False, out: Array = None,
    lse_out: Array = None, top_k: PerRow = None, top_p: PerRow = None, min_p: PerRow = None,
    filter_apply_order: str = "top_k_first",
) -> Any:
    rows, temperature, module = _rows(logits), _temperature(temperature), module_of(logits)
    leading, vocab = tuple(logits.shape[:-1]), logits.shape[-1]
    if leading not in (tuple(token_ids.shape), tuple(token_ids.shape[:-1])):
        raise ValueError(
            f"token_ids must have shape {leading}, or one axis more, not {tuple(token_ids.shape)}"
        )
    ids = token_ids.reshape(len(rows), math.prod(token_ids.shape[len(leading) :]))
    known = (ids >= 0) & (ids < vocab)
    places = numbers_like(rows)[:, None], module.where(known, ids, 0)
    given = {"top_k": top_k, "top_p": top_p, "min_p": min_p}
    filters = {name: filter_value(name, x) for name, x in given.items() if x is not None}
    if filters:
        if return_lse:
            raise ValueError("return_lse cannot be used with top_k, top_p or min_p")
        filters["filter_order"] = filter_apply_order
        known &= (probs := distribution(rows, temperature, **filters)).any(1)[:, None]
    logprobs, lse = _scores(rows, rows[places], temperature, **filters)
    if filters:
        logprobs = module.where(probs[places] > 0, logprobs, -math.inf)
    logprobs = into(out, module.where(known, logprobs, math.nan).reshape(token_ids.shape))
    return (logprobs, into(lse_out, lse.reshape(leading))) if return_lse else logprobs

# fmt: on


def top_p_renorm_probs(probs: Array, top_p: PerRow, is_deterministic: bool = False) -> Array:
    return distribution(probs, top_p=filter_value("top_p", top_p), from_probs=True)


@np.errstate(invalid="ignore")
def top_k_renorm_probs(probs: Array, top_k: PerRow, is_deterministic: bool = False) -> Array:
    kept = cast(_keep_top_k(probs, top_k, 0), "float32")
    return cast(kept / kept.sum(1)[:, None], probs.dtype)


def top_k_mask_logits(logits: Array, top_k: PerRow) -> Array:
    return _keep_top_k(logits, top_k, -math.inf)


def shared(value: PerRow) -> PerRow:
    """An array of one value stands for all rows."""
    return value.reshape(()) if getattr(value, "shape", ()) == (1,) else value


def filter_value(name: str, value: PerRow) -> PerRow:
    """FlashInfer takes a share, such as `min_p=1`, in a tensor of any type."""
    if name != "top_k" and library_of(value.__class__) and "float" not in dtype_name(value.dtype):
        value = cast(value, "float32")
    return shared(value)


def into(buffer: Array, values: Array) -> Array:
    if buffer is None:
        return values
    buffer[...] = values
    return buffer


def _rows(logits: Array) -> Array:
    if not library_of(logits.__class__) or not logits.ndim:
        checked_logits("logits", logits, 0)
        raise ValueError("logits must have shape [..., vocab], not ()")
    return logits.reshape(math.prod(logits.shape[:-1]), logits.shape[-1])


def _temperature(value: PerRow) -> PerRow:
    if library_of(value.__class__):
        return shared(value.reshape(-1))
    return 1.0 if value is None else value


@np.errstate(invalid="ignore")
def _nan_if_failed(probs: Array) -> Array:
    probs /= probs.any(1)[:, None]
    return probs


@np.errstate(all="ignore")
def _scores(rows: Array, some: Array, temperature: PerRow, **filters: Any) -> tuple[Array, Array]:
    """The logprobs of `some` of each row's logits, and the rows' log-sum-exp."""
    module = module_of(rows)
    best = sample(rows, temperature, seed=0, logprobs="processed", top_logprobs=1, **filters)
    share = module.where(best.ok[:, None], best.top_logprobs, math.nan)
    peak = cast(module.amax(rows, 1)[:, None], "float32")
    if not isinstance(temperature, int | float):
        temperature = like(peak, temperature).reshape(-1, 1)
    return (cast(some, "float32") - peak) / temperature + share, peak / temperature - share


def _keep_top_k(rows: Array, top_k: PerRow, rest: float) -> Array:
    """NaN stays, so that a bad row still shows."""
    checked_logits("the input", rows, 0)
    near = cast(rows, "float32").clip(-_FAR, _FAR)
    kept = distribution(near, _HOTTEST, shared(top_k)) > 0
    return cast(module_of(rows).where(kept | (near != near), rows, rest), rows.dtype)
