"""Other projects' samplers behind the signature of `testbed.sample`, for checks and benchmarks.

Each adapter does what that project's own callers do, and as little else as it can.
"""

import functools
import importlib
import importlib.metadata
from collections.abc import Callable
from typing import Any

import numpy as np

from testbed import backends
from testbed.core.errors import BackendError, InputError
from testbed.core.plugins import load_plugin
from testbed.core.sampling import Array, PerRow
from testbed.sampling.api import Sampler
from testbed.sampling.outside import OutsideSampler, declare
from testbed.sampling.validation import DEFAULTS, DTYPES

# Room in FlashInfer's generator for what one step consumes.
OFFSETS_A_STEP = 1024


def is_tensor(value: PerRow) -> bool:
    return not isinstance(value, int | float)


def is_on(value: PerRow, off: float) -> bool:
    return is_tensor(value) or value != off


def _column(value: PerRow) -> PerRow:
    return value[:, None] if is_tensor(value) else value


# Engines keep these tensors from step to step, so making them is no part of a call.
@functools.lru_cache(64)
def _constant(value: float | None, rows: int, dtype: Any, device: Any) -> Array:
    torch = importlib.import_module("torch")
    if value is None:
        return torch.arange(rows, dtype=dtype, device=device)
    return torch.full((rows,), value, dtype=dtype, device=device)


@functools.lru_cache(8)
def row_seeds(seed: int, rows: int, device: Any) -> Array:
    seeds = np.random.default_rng(seed).integers(1 << 63, size=rows)
    return importlib.import_module("torch").tensor(seeds, device=device)


def each_row(value: PerRow, logits: Array, dtype: Any) -> Array:
    return value if is_tensor(value) else _constant(value, len(logits), dtype, logits.device)


def scaled(logits: Array, temperature: PerRow) -> Array:
    """A float32 copy over the temperature, in one kernel."""
    return logits / each_row(temperature, logits, importlib.import_module("torch").float32)[:, None]


def without_greedy(temperature: PerRow, top_k: PerRow, vocab: int) -> tuple[PerRow, PerRow]:
    """Temperature 0 as top-1, and "no top-k" as the vocabulary size: how engines call kernels."""
    if isinstance(top_k, int):
        top_k = top_k if 0 < top_k < vocab else vocab
    else:
        top_k = top_k.where(top_k > 0, vocab).clamp(max=vocab)
    if isinstance(temperature, int | float):
        return (temperature, top_k) if temperature else (1.0, 1)
    warm = temperature > 0
    return temperature.where(warm, 1), importlib.import_module("torch").where(warm, top_k, 1).int()


def _transformers() -> Callable[..., Any]:
    import torch
    from transformers.generation import logits_process as hf

    @declare(dtypes=DTYPES, arrays="torch", ties="keep_all", per_row=(), bad_rows="unsupported")
    def sample(
        logits: Array,
        temperature: float = 1.0,
        top_k: int = 0,
        top_p: float = 1.0,
        min_p: float = 0.0,
    ) -> Array:
        scores = logits.float()
        if temperature == 0:
            return scores.argmax(-1)
        if temperature != 1:
            scores = hf.TemperatureLogitsWarper(float(temperature))(None, scores)
        if top_k > 0:
            scores = hf.TopKLogitsWarper(top_k)(None, scores)
        if top_p < 1:
            scores = hf.TopPLogitsWarper(top_p)(None, scores)
        if min_p > 0:
            scores = hf.MinPLogitsWarper(min_p)(None, scores)
        return torch.multinomial(scores.softmax(-1), 1)

    return sample


def _torch(arrays: str) -> Callable[..., Any]:
    import torch

    @declare(dtypes=DTYPES, arrays=arrays, ties="any", bad_rows="isolated")
    def sample(
        logits: Array, temperature: PerRow = 1.0, top_k: PerRow = 0, top_p: PerRow = 1.0
    ) -> Array:
        """`topk` or `sort`, `cumsum`, and the exponential race that `multinomial` runs."""
        if not is_on(temperature, 0):
            return logits.argmax(-1)
        vocab, tokens = logits.shape[1], None
        temperature, top_k = without_greedy(temperature, top_k, vocab)
        scores = scaled(logits, temperature)
        if not isinstance(top_k, int):
            scores, tokens = scores.sort(descending=True)
            ranks = torch.arange(vocab, device=logits.device)
            scores = scores.masked_fill(ranks >= top_k[:, None], -torch.inf)
        elif top_k < vocab:
            scores, tokens = scores.topk(top_k)
        elif is_on(top_p, 1):
            scores, tokens = scores.sort(descending=True)
        probs = scores.softmax(-1)
        if is_on(top_p, 1):
            probs = probs * (probs.cumsum(-1) - probs < _column(top_p))
        winners = (probs / torch.empty_like(probs).exponential_()).argmax(-1, keepdim=True)
        return winners if tokens is None else tokens.gather(1, winners)

    return sample


def _flashinfer(route: str) -> Callable[..., Any]:
    """`route` is "probs" (softmax, then a rejection kernel), "logits" or "cake"."""
    import flashinfer.sampling as fi
    import torch

    cake = importlib.import_module("flashinfer.cake_sampling") if route == "cake" else fi

    @declare(
        dtypes=DTYPES,
        arrays="torch-cuda",
        per_row=("temperature", "top_k", "top_p", *(() if route == "cake" else ("seed",))),
        batch_invariant=False,
    )
    def sample(
        logits: Array,
        temperature: PerRow = 1.0,
        top_k: PerRow = 0,
        top_p: PerRow = 1.0,
        seed: PerRow = None,
        position: int = 0,
    ) -> Array:
        vocab, offset = logits.shape[1], None if seed is None else position * OFFSETS_A_STEP
        if isinstance(seed, torch.Tensor):
            offset = torch.full_like(seed, offset)
        random = {"seed": seed, "offset": offset}
        temperature, top_k = without_greedy(temperature, top_k, vocab)
        use_k, use_p = is_on(top_k, vocab), is_on(top_p, 1)
        if route == "logits" and (use_k or not use_p):
            if use_k:  # this one takes 16-bit logits as they are
                scores = logits / _column(temperature)
                return fi.top_k_top_p_sampling_from_logits(scores, top_k, top_p, **random)
            return fi.sampling_from_logits(scaled(logits, temperature), **random)
        probs = fi.softmax(logits, temperature)
        if use_k and route == "cake":
            return cake.top_k_top_p_sampling_from_probs(
                probs, top_k, top_p, top_k_max=vocab if is_tensor(top_k) else None,
                philox_seed=seed, philox_offset=offset,
            )  # fmt: skip
        if use_k and use_p:
            return fi.top_k_top_p_sampling_from_probs(probs, top_k, top_p, **random)
        if use_k:
            return fi.top_k_sampling_from_probs(probs, top_k, **random)
        if use_p:
            return fi.top_p_sampling_from_probs(probs, top_p, **random)
        return fi.sampling_from_probs(probs, **random)

    return sample


def _vllm() -> Callable[..., Any]:
    import torch
    from vllm.v1.sample.ops.topk_topp_triton import apply_top_k_top_p_triton
    from vllm.v1.worker.gpu.sample.greedy_argmax import greedy_argmax
    from vllm.v1.worker.gpu.sample.gumbel import gumbel_sample

    @declare(dtypes=DTYPES, arrays="torch-cuda")
    def sample(
        logits: Array,
        temperature: PerRow = 1.0,
        top_k: PerRow = 0,
        top_p: PerRow = 1.0,
        seed: PerRow = 0,
        position: PerRow = 0,
    ) -> Array:
        if not is_on(temperature, 0):
            return greedy_argmax(logits)
        vocab, temperatures = logits.shape[1], each_row(temperature, logits, torch.float32)
        top_k = without_greedy(1.0, top_k, vocab)[1]
        use_k, use_p = is_on(top_k, vocab), is_on(top_p, 1)
        if use_k or use_p:
            logits = apply_top_k_top_p_triton(
                scaled(logits, without_greedy(temperature, 0, vocab)[0]),
                each_row(top_k, logits, torch.int32) if use_k else None,
                each_row(top_p, logits, torch.float32) if use_p else None,
                has_topp_only_rows=is_tensor(top_k) or not use_k,
            )
        return gumbel_sample(
            logits.contiguous(),
            _constant(None, len(logits), torch.int32, logits.device),
            temperatures,
            seed if is_tensor(seed) else row_seeds(seed, len(logits), logits.device),
            each_row(position, logits, torch.int64),
            not (use_k or use_p),
            False,
        )

    return sample


def ours(backend: str, arrays: str = "numpy") -> Callable[..., Any]:
    return declare(
        parameters=DEFAULTS,
        dtypes=DTYPES,
        arrays=arrays,
        ties="lowest_id",
        filter_order="top_k_first",
        bad_rows="flagged",
    )(Sampler(backend))


# A name, the distribution whose version to report, and what makes the adapter.
ADAPTERS: dict[str, tuple[str, Callable[[], Callable[..., Any]]]] = {
    **{name: ("decode-testbed", functools.partial(ours, name)) for name in backends.BACKENDS},
    "transformers": ("transformers", _transformers),
    "torch": ("torch", functools.partial(_torch, "torch")),
    "torch-cuda": ("torch", functools.partial(_torch, "torch-cuda")),
    "flashinfer": ("flashinfer-python", functools.partial(_flashinfer, "probs")),
    "flashinfer-logits": ("flashinfer-python", functools.partial(_flashinfer, "logits")),
    "flashinfer-cake": ("flashinfer-python", functools.partial(_flashinfer, "cake")),
    "vllm": ("vllm", _vllm),
}


def is_redundant(name: str, temperature: float, top_k: float, top_p: float) -> bool:
    """Whether, on such rows, an adapter takes another one's route or a slower one than that."""
    if not name.startswith("flashinfer"):
        return False
    takes_part = {
        "flashinfer": not (top_k and top_p < 1),
        "flashinfer-logits": top_k or top_p == 1,
        "flashinfer-cake": top_k,
    }
    return not (temperature and takes_part.get(name, True))


def adapter(name: str, make: Callable[[], Callable[..., Any]] | None = None) -> OutsideSampler:
    """One of ADAPTERS, or what `make` gives in its name. A `BackendError` says what it lacks."""
    distribution, usual = ADAPTERS[name]
    try:
        return OutsideSampler((make or usual)(), name)
    except ImportError as error:
        raise BackendError(f"the {name} adapter needs {distribution} installed: {error}") from None


@functools.cache
def version_of(name: str) -> str:
    """The installed version of what an adapter calls, or "" if that is not known."""
    try:
        return importlib.metadata.version(ADAPTERS[name][0]) if name in ADAPTERS else ""
    except importlib.metadata.PackageNotFoundError:  # it is on the path, but not installed
        return ""


def find_sampler(name: str) -> OutsideSampler:
    """The sampler that a command line names: an adapter, or MODULE:NAME."""
    if name in ADAPTERS:
        return adapter(name)
    if ":" not in name:
        raise InputError(f"a sampler is MODULE:NAME or one of {', '.join(ADAPTERS)}, not {name!r}")
    return OutsideSampler(load_plugin(name), name)
