"""Our sampler behind the signatures of `flashinfer.sampling` 0.7.8:

    from testbed.sampling import flashinfer as sampling

docs/sampling.md lists where the results differ. `deterministic`, `batch_invariant` and `top_k_max`
choose among FlashInfer's kernels, and have no effect here.
"""

import importlib
from typing import Any

from testbed.core.sampling import Array, PerRow, SampleResult
from testbed.sampling.api import probs as distribution
from testbed.sampling.api import sample
from testbed.sampling.arrays import library_of

__all__ = [
    "min_p_sampling_from_probs",
    "sampling_from_logits",
    "sampling_from_probs",
    "softcap_sampling_from_logits",
    "top_k_sampling_from_probs",
    "top_k_top_p_sampling_from_logits",
    "top_k_top_p_sampling_from_probs",
    "top_p_sampling_from_probs",
]

# The signatures keep several parameters to a line, so that they can be compared at a glance.
# fmt: off

def sampling_from_probs(
    probs: Array, indices: Array = None, deterministic: bool = True, generator: Any = None,
    check_nan: bool = False, seed: PerRow = None, offset: PerRow = None,
    return_valid: bool = False, *, batch_invariant: bool = False, out: Array = None,
) -> Any:
    return _from_probs(**locals())


def top_p_sampling_from_probs(
    probs: Array, top_p: PerRow, indices: Array = None, deterministic: bool = True,
    generator: Any = None, check_nan: bool = False, seed: PerRow = None, offset: PerRow = None,
    return_valid: bool = False, *, batch_invariant: bool = False, out: Array = None,
) -> Any:
    return _from_probs(**locals())


def top_k_sampling_from_probs(
    probs: Array, top_k: PerRow, indices: Array = None, deterministic: bool = True,
    generator: Any = None, check_nan: bool = False, seed: PerRow = None, offset: PerRow = None,
    return_valid: bool = False, *, batch_invariant: bool = False, out: Array = None,
) -> Any:
    return _from_probs(**locals())


def min_p_sampling_from_probs(
    probs: Array, min_p: PerRow, indices: Array = None, deterministic: bool = True,
    generator: Any = None, check_nan: bool = False, seed: PerRow = None, offset: PerRow = None,
    return_valid: bool = False, *, batch_invariant: bool = False, out: Array = None,
) -> Any:
    return _from_probs(**locals())


def top_k_top_p_sampling_from_probs(
    probs: Array, top_k: PerRow, top_p: PerRow, indices: Array = None,
    filter_apply_order: str = "top_k_first", deterministic: bool = True, generator: Any = None,
    check_nan: bool = False, seed: PerRow = None, offset: PerRow = None,
    return_valid: bool = False, top_k_max: int | None = None, *, batch_invariant: bool = False,
    out: Array = None,
) -> Any:
    return _from_probs(**locals())


def sampling_from_logits(
    logits: Array, indices: Array = None, deterministic: bool = True, generator: Any = None,
    check_nan: bool = False, seed: PerRow = None, offset: PerRow = None, *,
    batch_invariant: bool = False, temperature: PerRow = None, return_logprob: bool = False,
    out: Array = None, logprob_out: Array = None,
) -> Any:
    return _from_logits(**locals())


def top_k_top_p_sampling_from_logits(
    logits: Array, top_k: PerRow, top_p: PerRow, indices: Array = None,
    filter_apply_order: str = "top_k_first", deterministic: bool = True, generator: Any = None,
    check_nan: bool = False, seed: PerRow = None, offset: PerRow = None,
    top_k_max: int | None = None, *, batch_invariant: bool = False, temperature: PerRow = None,
    return_logprob: bool = False, return_kept_logprob: bool = False, out: Array = None,
    logprob_out: Array = None, kept_logprob_out: Array = None,
) -> Any:
    return _from_logits(**locals())

# fmt: on


def softcap_sampling_from_logits(
    logits: Array, temperature: Array, seed: PerRow, softcap: float, *, out: Any = None
) -> tuple[Array, ...]:
    """The argmax, sample, entropy and probabilities of soft-capped torch logits. Not fused."""
    capped = (logits.float() / softcap).tanh() * softcap
    each = temperature.repeat_interleave(len(logits) // len(temperature))
    warm = each.clamp(min=1e-6)
    key = seed[0] if getattr(seed, "ndim", 0) else seed
    tokens = sample(capped, warm.where(each > 0, each), seed=key).tokens
    weights = distribution(capped, warm)
    best = sample(capped, 0, seed=0).tokens
    results = best.long(), tokens.long(), -weights.xlogy(weights).sum(-1), weights.bfloat16()
    return tuple(map(_into, out or [None] * 4, results))


def _from_probs(probs: Array, return_valid: bool, **given: Any) -> Any:
    tokens, result = _draw(probs, given, from_probs=True)
    return (tokens, result.ok) if return_valid else tokens


def _from_logits(logits: Array, temperature: PerRow, **given: Any) -> Any:
    wants_full = given["return_logprob"] or given["logprob_out"] is not None
    wants_kept = given.get("return_kept_logprob") or given.get("kept_logprob_out") is not None
    temperature = 1.0 if temperature is None else temperature
    logprobs = "processed" if wants_full or wants_kept else None
    tokens, result = _draw(logits, given, temperature=temperature, logprobs=logprobs)
    returned = [tokens]
    if wants_full:
        full = result.logprobs
        if "top_k" in given:  # the best token is in both distributions, and gives their ratio
            shared = {"temperature": temperature, "logprobs": "processed", "top_logprobs": 1}
            fixed = given | {"seed": 0, "offset": 0, "out": None}
            kept: Array = _draw(logits, fixed, **shared)[1].top_logprobs
            unfiltered = fixed | {"top_k": 0, "top_p": 1.0}
            whole: Array = _draw(logits, unfiltered, **shared)[1].top_logprobs
            full = full + (whole - kept)[:, 0]
        returned.append(_into(given["logprob_out"], full))
    if wants_kept:
        returned.append(_into(given["kept_logprob_out"], result.logprobs))
    return tuple(returned) if len(returned) > 1 else tokens


def _draw(rows: Array, given: dict[str, Any], **parameters: Any) -> tuple[Array, SampleResult]:
    if given["check_nan"] and (rows != rows).any():
        raise ValueError("the input contains NaN")
    indices = given["indices"]
    for name in {"top_k", "top_p", "min_p"} & given.keys():
        value = _shared(given[name])
        by_source = indices is not None and getattr(value, "shape", ()) != ()
        parameters[name] = value[indices] if by_source else value
    seed, offset = given["seed"], given["offset"]
    if seed is None or offset is None:
        seed, offset = _next_seed(rows, given["generator"]), 0
    result = sample(
        rows,
        seed=_shared(seed) if len(rows if indices is None else indices) > 1 else seed,
        position=_signed(_shared(offset)),
        indices=indices,
        filter_order=given.get("filter_apply_order", "top_k_first"),
        **parameters,
    )
    tokens = result.tokens
    if library_of(indices.__class__) == library_of(tokens.__class__):
        tokens = tokens.to(indices.dtype) if _is_torch(tokens) else tokens.astype(indices.dtype)
    return _into(given["out"], tokens), result


def _is_torch(value: Any) -> bool:
    return library_of(value.__class__) == "torch"


def _shared(value: PerRow) -> PerRow:
    return value.reshape(()) if getattr(value, "shape", ()) == (1,) else value


def _signed(offset: PerRow) -> PerRow:
    if _is_torch(offset) and not offset.dtype.is_signed:
        return offset.view(importlib.import_module("torch").int64)
    return offset


def _next_seed(rows: Array, generator: Any) -> PerRow:
    """A seed from torch's generator, which advances on every call and on every graph replay."""
    if generator is None and not _is_torch(rows):
        return None
    device = rows.device if generator is None else generator.device
    return importlib.import_module("torch").randint(1 << 62, (), generator=generator, device=device)


def _into(buffer: Array, values: Array) -> Array:
    if buffer is None:
        return values
    buffer[...] = values
    return buffer
