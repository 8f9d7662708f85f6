"""Our sampler behind the signatures of `flashinfer.sampling` 0.7.8:

    from testbed.sampling import flashinfer as sampling

docs/sampling.md lists where the results differ. `deterministic`, `is_deterministic`, `enable_pdl`
and `top_k_max` choose among FlashInfer's kernels, and have no effect here.
"""

import importlib
from typing import Any

import numpy as np

from testbed.core.sampling import Array, PerRow, SampleResult
from testbed.sampling.api import probs as distribution
from testbed.sampling.api import sample, verify
from testbed.sampling.arrays import cast, device_of, library_of, module_of, numbers_like
from testbed.sampling.flashinfer_rows import (
    filter_value,
    into,
    log_probs,
    log_softmax,
    shared,
    softmax,
    top_k_mask_logits,
    top_k_renorm_probs,
    top_p_renorm_probs,
)
from testbed.sampling.parameters import per_row

__all__ = [
    "chain_speculative_sampling",
    "log_probs",
    "log_softmax",
    "min_p_sampling_from_probs",
    "sampling_from_logits",
    "sampling_from_probs",
    "softcap_sampling_from_logits",
    "softmax",
    "top_k_mask_logits",
    "top_k_renorm_prob",
    "top_k_renorm_probs",
    "top_k_sampling_from_probs",
    "top_k_top_p_sampling_from_logits",
    "top_k_top_p_sampling_from_probs",
    "top_p_renorm_prob",
    "top_p_renorm_probs",
    "top_p_sampling_from_probs",
]
top_k_renorm_prob, top_p_renorm_prob = top_k_renorm_probs, top_p_renorm_probs

# Far from any distance between two seeds that a caller would choose: 2^64 over the golden ratio.
_SEED_STEP = 0x9E3779B97F4A7C15 - (1 << 64)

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


def chain_speculative_sampling(
    draft_probs: Array, draft_token_ids: Array, target_probs: Array,
    maybe_output_accepted_token_num: Array = None,
    maybe_output_emitted_draft_token_num: Array = None, deterministic: bool = True,
    generator: Any = None, seed: PerRow = None, offset: PerRow = None,
) -> tuple[Array, Array, Array]:
    random = _randomness(target_probs, len(target_probs), locals())
    result = verify(target_probs, draft_token_ids, draft_probs, from_probs=True, **random)
    emitted = (result.count - 1).clip(0, None)
    later = _accepted_later(draft_probs, draft_token_ids, target_probs, emitted, random)
    return (
        result.tokens,
        _added(maybe_output_accepted_token_num, cast(emitted + later * result.ok, "int32")),
        _added(maybe_output_emitted_draft_token_num, emitted),
    )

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
    return tuple(map(into, out or [None] * 4, results))


def _accepted_later(
    draft_probs: Array, drafts: Array, target_probs: Array, emitted: Array, random: dict[str, Any]
) -> Array:
    """How many drafts after the first rejected one would be accepted, each judged alone."""
    module, (rows, k, vocab) = module_of(target_probs), draft_probs.shape
    if not rows or k < 2:
        return 0
    places = numbers_like(draft_probs[0])
    at = numbers_like(drafts)[:, None], places, drafts.clip(0, vocab - 1)
    p, q = cast(target_probs[at], "float32"), cast(draft_probs[at], "float32")
    odds = module.stack([(q - p).clip(0, None), p], -1).reshape(rows * k, 2)
    seed, position = (_repeated(random[name], k) for name in ("seed", "position"))
    drawn = sample(odds, seed=seed, position=position + numbers_like(odds) % k, from_probs=True)
    accepted = drawn.tokens.reshape(rows, k) == 1
    return (accepted & (drafts >= 0) & (places > emitted[:, None])).sum(1)


def _repeated(value: PerRow, times: int) -> PerRow:
    if not np.ndim(value):
        return value
    return value.repeat_interleave(times) if _is_torch(value) else np.repeat(value, times)


def _added(total: Array, more: Array) -> Array:
    return more if total is None else into(total, total + more)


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
        returned.append(into(given["logprob_out"], full))
    if wants_kept:
        returned.append(into(given["kept_logprob_out"], result.logprobs))
    return tuple(returned) if len(returned) > 1 else tokens


def _draw(rows: Array, given: dict[str, Any], **parameters: Any) -> tuple[Array, SampleResult]:
    if given["check_nan"] and (rows != rows).any():
        raise ValueError("the input contains NaN")
    indices = given["indices"]
    for name in {"top_k", "top_p", "min_p"} & given.keys():
        value = filter_value(name, given[name])
        by_source = indices is not None and getattr(value, "shape", ()) != ()
        parameters[name] = value[indices] if by_source else value
    result = sample(
        rows,
        **_randomness(rows, len(rows if indices is None else indices), given),
        indices=indices,
        filter_order=given.get("filter_apply_order", "top_k_first"),
        **parameters,
    )
    tokens = result.tokens
    if library_of(indices.__class__) == library_of(tokens.__class__):
        tokens = cast(tokens, indices.dtype)
    return into(given["out"], tokens), result


def _randomness(rows: Array, count: int, given: dict[str, Any]) -> dict[str, Any]:
    seed, offset = given["seed"], given["offset"]
    if seed is None or offset is None:
        return {"seed": _next_seed(rows, given["generator"]), "position": 0}
    seed, offset = _signed(shared(seed)), _signed(shared(offset))
    if np.ndim(seed):
        seed = _signed(per_row("seed", seed, count, device_of(rows)))
        seed = seed if given.get("batch_invariant") else _set_apart(seed)
    return {"seed": seed, "position": offset}


def _set_apart(seeds: Array) -> Array:
    """Seeds that give independent rows. The first of each value stays as it is."""
    order = seeds.argsort(**{"stable": True} if _is_torch(seeds) else {"kind": "stable"})
    ranked, apart = seeds[order], module_of(seeds).empty_like(seeds)
    repeats = numbers_like(seeds) - module_of(seeds).searchsorted(ranked, ranked)
    apart[order] = ranked + repeats * _SEED_STEP
    return apart


def _is_torch(value: Any) -> bool:
    return library_of(value.__class__) == "torch"


def _signed(value: PerRow) -> PerRow:
    if not library_of(value.__class__) or "int" not in str(value.dtype):
        return value
    is_unsigned = str(value.dtype).endswith("uint64")
    return value.view(module_of(value).int64) if is_unsigned else cast(value, "int64")


def _next_seed(rows: Array, generator: Any) -> PerRow:
    """A seed from torch's generator, which advances on every call and on every graph replay."""
    if generator is None and not _is_torch(rows):
        return None
    device = rows.device if generator is None else generator.device
    return importlib.import_module("torch").randint(1 << 62, (), generator=generator, device=device)
