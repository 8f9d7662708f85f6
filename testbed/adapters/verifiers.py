"""Other projects' verifiers of draft tokens behind the signature of `testbed.verify`."""

import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from testbed import backends
from testbed.adapters import samplers
from testbed.adapters.samplers import each_row, is_on, without_greedy
from testbed.core.errors import InputError
from testbed.core.plugins import load_plugin
from testbed.core.sampling import Array, PerRow
from testbed.sampling.api import Sampler
from testbed.sampling.outside import DRAFT_PARAMETERS, OutsideSampler, declare
from testbed.sampling.validation import DEFAULTS, DTYPES

_CONVENTIONS: dict[str, Any] = {"dtypes": DTYPES, "arrays": "torch-cuda", "per_row": ()}


def _vllm() -> Callable[..., Any]:
    import torch
    from vllm.v1.sample.ops.topk_topp_triton import apply_top_k_top_p_triton
    from vllm.v1.worker.gpu.spec_decode.rejection_sampler_utils import rejection_sample

    # vLLM has these tensors at hand before it verifies, so making them is no part of a call.
    @functools.lru_cache(8)
    def layout(rows: int, places: int, position: int, device: Any) -> SimpleNamespace:
        line = torch.arange(rows * places, dtype=torch.int32, device=device)
        return SimpleNamespace(
            starts=torch.arange(rows + 1, dtype=torch.int32, device=device) * places,
            requests=line[:rows].clone(),
            request=line // places,
            place=line % places,
            position=(line % places).long() + position,
        )

    @functools.lru_cache(1)  # by the tensor's identity
    def input_tokens(draft_tokens: Array) -> Array:
        return torch.nn.functional.pad(draft_tokens.int(), (1, 0)).flatten()

    @declare(**_CONVENTIONS)
    def verify(
        logits: Array,
        draft_tokens: Array,
        draft_logits: Array | None = None,
        temperature: float = 1.0,
        top_k: int = 0,
        top_p: float = 1.0,
        seed: int = 0,
        position: int = 0,
    ) -> Any:
        (rows, places, vocab), lines = logits.shape, logits.flatten(0, 1)
        top_k, at = (
            without_greedy(1.0, top_k, vocab)[1],
            layout(rows, places, position, lines.device),
        )
        scores = samplers.scaled(lines, temperature or 1.0)
        if filtered := is_on(top_k, vocab) or is_on(top_p, 1):
            scores = apply_top_k_top_p_triton(
                scores,
                each_row(top_k, lines, torch.int32) if is_on(top_k, vocab) else None,
                each_row(top_p, lines, torch.float32) if is_on(top_p, 1) else None,
                has_topp_only_rows=not is_on(top_k, vocab),
            )
        drafted = SimpleNamespace(values=draft_logits, row_mapping=None)
        tokens, count = rejection_sample(
            target_logits=scores,
            draft_logits_cache=None if draft_logits is None else drafted,
            draft_sampled=input_tokens(draft_tokens),
            cu_num_logits=at.starts,
            pos=at.position,
            idx_mapping=at.requests,
            expanded_idx_mapping=at.request,
            expanded_local_pos=at.place,
            temperature=each_row(temperature, logits, torch.float32),
            seed=samplers.row_seeds(seed, rows, logits.device),
            num_speculative_steps=places - 1,
            skip_masked_vocab_blocks=filtered,
        )
        return SimpleNamespace(tokens=tokens, count=count)

    return verify


def _flashinfer() -> Callable[..., Any]:
    import flashinfer.sampling as fi

    @declare(**_CONVENTIONS, batch_invariant=False)
    def verify(
        logits: Array,
        draft_tokens: Array,
        draft_logits: Array,
        temperature: PerRow = 1.0,
        top_k: PerRow = 0,
        top_p: PerRow = 1.0,
        seed: int = 0,
        position: int = 0,
    ) -> Array:
        temperature, top_k = without_greedy(temperature, top_k, logits.shape[-1])
        target = fi.softmax(logits.flatten(0, 1), temperature)
        if is_on(top_k, logits.shape[-1]):
            target = fi.top_k_renorm_probs(target, top_k)
        if is_on(top_p, 1):
            target = fi.top_p_renorm_probs(target, top_p)
        return fi.chain_speculative_sampling(
            fi.softmax(draft_logits.flatten(0, 1), temperature).view(draft_logits.shape),
            draft_tokens.int(),
            target.view(logits.shape),
            seed=seed,
            offset=position * samplers.OFFSETS_A_STEP,
        )[0]

    return verify


def _ours(backend: str) -> Callable[..., Any]:
    names = {*DEFAULTS, *DRAFT_PARAMETERS} - {"uniforms"}
    verify = functools.partial(Sampler(backend).verify)  # a bound method takes no declaration
    return declare(parameters=names, dtypes=DTYPES, filter_order="top_k_first")(verify)


VERIFIERS: dict[str, Callable[[], Callable[..., Any]]] = {
    **{name: functools.partial(_ours, name) for name in backends.BACKENDS},
    "flashinfer": _flashinfer,
    "vllm": _vllm,
}


def find_verifier(name: str) -> OutsideSampler:
    """The verifier that a command line names: one of VERIFIERS, or MODULE:NAME."""
    if name in VERIFIERS:
        return samplers.adapter(name, VERIFIERS[name])
    if ":" not in name:
        raise InputError(
            f"a verifier is MODULE:NAME or one of {', '.join(VERIFIERS)}, not {name!r}"
        )
    if not (found := OutsideSampler(load_plugin(name), name)).verifies:
        raise InputError(f"{name} is no verifier: it has no parameter draft_tokens")
    return found
