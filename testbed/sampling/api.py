"""`sample`, `probs`, `verify` and `Sampler`."""

import functools
from typing import Any

from testbed import backends
from testbed.core.arguments import one_of
from testbed.core.errors import BackendError
from testbed.core.sampling import (
    Array,
    PerRow,
    Repeatable,
    SamplerBackend,
    SampleResult,
    VerifyResult,
)
from testbed.sampling.arrays import (
    HOST,
    Layout,
    device_of,
    dtype_name,
    from_numpy,
    layout_on_gpu,
    library_of,
)
from testbed.sampling.validation import DEFAULTS, changed, checked_call

_SCALARS = (int, float, str, type(None))
_MAX_LAYOUTS = 1024


def sample(
    logits: Array,
    temperature: PerRow = 1.0,
    top_k: PerRow = 0,
    top_p: PerRow = 1.0,
    min_p: PerRow = 0.0,
    seed: PerRow | None = None,
    position: PerRow = 0,
    uniforms: PerRow | None = None,
    indices: Array | None = None,
    filter_order: str = "top_k_first",
    logprobs: str | None = None,
    backend: str = "auto",
    **options: Any,
) -> SampleResult:
    """Draw one token from each row of `logits`, the same one on every back end.

    The call is pure: equal arguments give equal tokens. **A decode loop must advance `position`**,
    or every step draws with the same random number.

    `logits` is [rows, vocab] in NumPy, CuPy or torch, and results are of its library and device.
    Each number below is a scalar or has one value an output row. No input is written to. A row
    with NaN, +inf or no finite logit fails alone: its token is -1 and its `ok` false.

    Args:
        temperature: Up to 1e6. Under 1e-6, which includes 0, it takes the best token.
        top_k: Keep the k best tokens, the lower id winning a tie. 0 and -1 are off, and so is
            None for any filter.
        top_p: Keep the fewest best tokens that hold this share of the mass, and at least one.
        min_p: Keep the tokens at least this share as likely as the best.
        seed: With one a row, a row's draw depends on its seed and position alone. A scalar gives
            each row a stream of its own, and None takes a fresh seed.
        position: Which number of the stream to use.
        uniforms: float64 in [0, 1), used instead of the generator.
        indices: The row of `logits` that each output row reads.
        filter_order: "top_k_first" takes top-p of what top-k kept, "min_p_first" of what min-p and
            top-k kept, and "joint" of the whole row.
        logprobs: "raw" (before any processing) or "processed" (as drawn).
        backend: "cpu", "numba-cuda", "cupy", or "auto" for the fastest where the logits are.

    Keyword Args:
        top_logprobs: Also report so many of the best tokens.
        cumulative_logprobs: Sums so far, to which this step's logprobs are added.
        logit_bias: A {token: bias} dict, a list of them, or padded (tokens, biases) matrices.
        history, history_len, prompt_len: Each row's prompt and generated tokens, as lists or as
            a padded matrix with lengths.
        repetition_penalty, no_repeat_ngram_size: These look at the whole history.
        presence_penalty, frequency_penalty: These look at the generated tokens.
        min_tokens, end_tokens: Ban the end tokens until so many tokens have been generated.
        allowed_bitmask: int32 [rows, ceil(vocab / 32)], with a bit set for each allowed token.
        bad_words: Token sequences never to complete, for all rows or as one list of them a row.
        from_probs: The rows hold probabilities, which need not add up to 1.
        algorithm, max_rounds: "inverse_cdf", or "rejection" with a cap on its rounds.
    """
    given = changed(locals())
    return _run("sample", logits, given | _known(options) if options else given, backend)


def probs(
    logits: Array,
    temperature: PerRow = 1.0,
    top_k: PerRow = 0,
    top_p: PerRow = 1.0,
    min_p: PerRow = 0.0,
    *,
    backend: str = "auto",
    **options: Any,
) -> Array:
    """The float32 [rows, vocab] distribution that `sample` draws from, given the same arguments.

    Arguments that concern only the draw, such as `seed`, are checked and have no effect.
    A failed row is all zero.
    """
    return _run("probs", logits, changed(locals()) | _known(options), backend)


def verify(
    logits: Array,
    draft_tokens: Array,
    draft_logits: Array | None = None,
    draft_len: PerRow | None = None,
    *,
    backend: str = "auto",
    **parameters: Any,
) -> VerifyResult:
    """Accept a run of each row's draft tokens and add one more, as speculative decoding does.

    The tokens follow `probs`, whatever the drafts are. Place i has position `position + i`, and
    the history grown by the drafts before it. **A decode loop must advance `position` by `count`.**

    Args:
        logits: [rows, k + 1, vocab]: the target model's, before each draft and after the last.
        draft_tokens: [rows, k]. A negative token ends a row's drafts.
        draft_logits: [rows, k, vocab], if drafts were drawn from their softmax at `temperature`.
            A draft is then accepted with chance min(1, p / q). Without them, it is accepted if
            `sample` draws it, so the tokens are those of plain decoding.
        draft_len: How many of a row's drafts count.
        **parameters: Those of `sample` but `uniforms`. `allowed_bitmask` has a line for each place.
    """
    drafts = draft_tokens, draft_logits, draft_len
    return _run("verify", logits, _known(parameters), backend, drafts)


class Sampler:
    """`sample`, `probs` and `verify` with a back end and some parameters fixed.

    Arrays are held, not copied: change one in place, and the next call sees the change.

        sampler = Sampler(top_k=50, seed=seeds, position=positions)
        tokens = sampler(logits).tokens
    """

    def __init__(self, backend: str = "auto", **parameters: Any) -> None:
        if one_of("backend", backend, "auto", *backends.BACKENDS) != "auto":
            backends.resolve(backend)
        self.backend = backend
        self._parameters = _known(parameters)
        self._prepared: dict[Layout, Repeatable] = {}

    def sample(
        self, logits: Array, *, out: SampleResult | None = None, **parameters: Any
    ) -> SampleResult:
        """`testbed.sample`. Parameters given here replace the fixed ones for this call.

        `out`, an earlier result of the same shape, is overwritten and returned. On a GPU that
        saves the allocations, which are a third of a call's host time.
        """
        layout = None if parameters or self.backend == "cpu" else layout_on_gpu(logits)
        if layout is None:
            result = _run("sample", logits, self._parameters | _known(parameters), self.backend)
        else:
            result = (self._prepared.get(layout) or self._prepare(logits, layout))(logits, out)
        return result if out is None or result is out else _copied(result, out)

    __call__ = sample

    def _prepare(self, logits: Array, layout: Layout) -> Repeatable:
        """Check and pack the parameters once, unless some are on the host and may change."""
        given, backend, prepared = self._parameters, self.backend, None
        held = (isinstance(x, _SCALARS) or device_of(x) != HOST for x in given.values())
        if all(held) and given.get("bad_words") is None:  # which packing copies
            sampler: Any = backend_named(_best_gpu() if backend == "auto" else backend)
            prepared = sampler.prepare(checked_call(logits, given, device_of(logits)))
        if len(self._prepared) >= _MAX_LAYOUTS:
            self._prepared.clear()
        self._prepared[layout] = ready = prepared or (
            lambda x, _: _run("sample", x, given, backend)
        )
        return ready

    def probs(self, logits: Array, **parameters: Any) -> Array:
        return _run("probs", logits, self._parameters | _known(parameters), self.backend)

    def verify(
        self,
        logits: Array,
        draft_tokens: Array,
        draft_logits: Array | None = None,
        draft_len: PerRow | None = None,
        **parameters: Any,
    ) -> VerifyResult:
        drafts = draft_tokens, draft_logits, draft_len
        return _run("verify", logits, self._parameters | _known(parameters), self.backend, drafts)


def _known(parameters: dict[str, Any]) -> dict[str, Any]:
    for name in parameters:
        if name not in DEFAULTS:
            raise TypeError(f"the sampler has no parameter {name!r}; it has {', '.join(DEFAULTS)}")
    return parameters


def _copied(result: SampleResult, out: SampleResult) -> SampleResult:
    if not isinstance(out, SampleResult):
        raise TypeError(f"out must be an earlier result, not {type(out).__name__}")
    for name, new, old in zip(out._fields, result, out, strict=True):
        if _described(new) != _described(old):
            raise ValueError(f"out.{name} must be {_described(new)}, not {_described(old)}")
    for new, old in zip(result, out, strict=True):
        if old is not None:
            old[...] = new
    return out


def _described(array: Array) -> str:
    if not (library := library_of(array.__class__)):
        return f"{array!r:.60}"
    place = "the host" if device_of(array) == HOST else f"GPU {device_of(array)}"
    return f"{library} {dtype_name(array.dtype)} of shape {tuple(array.shape)} on {place}"


def _run(
    method: str, logits: Array, given: dict[str, Any], backend: str, drafts: Any = None
) -> Any:
    home = device_of(logits)
    if backend == "auto":
        backend = "cpu" if home == HOST else _best_gpu()
    sampler = backend_named(one_of("backend", backend, *backends.BACKENDS, "auto"))
    call = checked_call(logits, given, HOST if backend == "cpu" else max(home, 0), drafts)
    result = getattr(sampler, method)(call)
    library = str(library_of(logits.__class__))
    if call.logits is logits or library == "numpy":
        return result
    if method == "probs":
        return from_numpy(result, library, home)
    return result._make(x if x is None else from_numpy(x, library, home) for x in result)


def _best_gpu() -> str:
    if name := backends.best_gpu():
        return name
    raise BackendError(
        "the logits are on a GPU, but no GPU back end runs here: install the cupy or the "
        "numba-cuda extra of decode-testbed, or pass backend='cpu' to have them copied"
    )


@functools.cache
def backend_named(name: str) -> SamplerBackend:
    """The sampler of a back end, which takes calls that are valid already."""
    if backends.resolve(name) == "cpu":
        from testbed.backends.cpu_sampling import CpuSampler

        return CpuSampler()
    from testbed.backends.gpu_sampling import GpuSampler

    return GpuSampler(name)
