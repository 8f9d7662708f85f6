"""A validated sampler call, as a back end receives it, and its result.

Arrays stay where the caller has them, in their own dtype and strides. One on the host is a NumPy
array whose values are known to be in range. One on a GPU is a CuPy array or a torch tensor of the
right dtype and shape, whose values the kernel checks. A back end writes to none of them.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

Array = Any
# A Python scalar, an array of shape [rows], or a device array of shape [] that all rows share.
# Float arrays are float16, bfloat16 (device only), float32 or float64, and all but `uniforms` are
# rounded to float32 before use. Integer arrays are int32 or int64; seeds may also be uint64.
PerRow = Any

MAX_VOCAB = 1 << 21
MAX_ROUNDS = 1 << 16
MAX_TOP_LOGPROBS = 1024
MAX_DRAFTS = 1023


@dataclass(slots=True)
class Edits:
    """What changes a row's logits before temperature. Matrices have one line an output row.

    Token matrices are int32 or int64. A line that all rows share has a row stride of 0.
    """

    # [rows, n] each. A negative token is padding, and a line names a token once.
    bias_tokens: Array | None = None
    bias_values: Array | None = None  # finite or -inf
    # [rows, n]. A line's first `history_len` tokens count: the prompt, then what was generated.
    history: Array | None = None
    history_len: PerRow = 0  # in [0, n]
    prompt_len: PerRow = 0  # in [0, history_len]
    repetition_penalty: PerRow = 1.0  # in [1e-6, 1e6]; over the whole history
    presence_penalty: PerRow = 0.0  # finite; over the generated tokens
    frequency_penalty: PerRow = 0.0  # finite; over the generated tokens
    no_repeat_ngram_size: PerRow = 0  # 0 is off; over the whole history
    min_tokens: PerRow = 0  # `end_tokens` are banned while history_len - prompt_len is less
    end_tokens: Array | None = None  # [rows, n]; a negative token is padding
    # int32 [rows, ceil(vocab / 32)]: token t is allowed if bit t % 32 of word t // 32 is set.
    # With drafts it is [rows, k + 1, words].
    allowed_bitmask: Array | None = None
    # [rows, n]. A line holds its sequences in turn, with negative entries between and after them.
    bad_words: Array | None = None


@dataclass(slots=True)
class Drafts:
    """What `testbed.verify` is to judge. A row's drafts end at `length` or at a negative token."""

    tokens: Array  # int32 or int64 [rows, k]
    length: PerRow  # in [0, k]
    logits: Array | None = None  # [source rows, k, vocab]
    dtype: str = "float32"  # of those logits


@dataclass(slots=True)
class SampleCall:
    """The arguments of `testbed.sample`, `probs` or `verify`, after validation."""

    # [source rows, vocab], or with drafts [source rows, k + 1, vocab].
    logits: Array  # on the host, bfloat16 comes viewed as uint16
    dtype: str  # "float32", "float16" or "bfloat16"
    rows: int  # output rows, which may be 0
    vocab: int
    temperature: PerRow = 1.0
    top_k: PerRow = 0
    top_p: PerRow = 1.0
    min_p: PerRow = 0.0
    # A scalar is in [0, 2^64), and a signed array wraps. Only shape [rows] is "one seed a row".
    # None only if the caller gave neither a seed nor uniforms: the back end takes a fresh one.
    seed: PerRow | None = 0
    position: PerRow = 0  # in [0, 2^63)
    uniforms: PerRow | None = None  # float64; never with `max_rounds`
    indices: Array | None = None  # [rows]
    joint: bool = False
    logprobs: str | None = None  # "raw" or "processed"
    top_logprobs: int = 0  # only with `logprobs`; may exceed the vocabulary
    cumulative_logprobs: PerRow | None = None  # only with `logprobs`
    from_probs: bool = False  # then temperature is 1.0 and there are no edits
    max_rounds: int = 0  # over 0 selects the rejection sampler
    edits: Edits | None = None
    min_p_first: bool = False  # never with `joint`
    drafts: Drafts | None = None  # never with `uniforms`; their logits never with `max_rounds`


class SampleResult(NamedTuple):
    """What `testbed.sample` returns. A field that was not asked for is None."""

    tokens: Array  # int32 [rows]; -1 where the row failed
    ok: Array  # bool [rows]
    logprobs: Array | None = None  # float32 [rows]; -inf where the row failed
    top_tokens: Array | None = None  # int32 [rows, n], best first, padded with -1
    top_logprobs: Array | None = None  # float32 [rows, n], padded with -inf
    cumulative_logprobs: Array | None = None  # float32 [rows]: those passed in + `logprobs`
    rounds: Array | None = None  # int32 [rows]: 0 if failed, max_rounds + 1 after the fallback


class VerifyResult(NamedTuple):
    """What `testbed.verify` returns. Past a row's `count`, tokens are -1 and logprobs -inf."""

    tokens: Array  # int32 [rows, k + 1]: the accepted drafts, then one token more
    count: Array  # int32 [rows]; 0 where the row failed
    ok: Array  # bool [rows]
    logprobs: Array | None = None  # float32 [rows, k + 1]
    top_tokens: Array | None = None  # int32 [rows, k + 1, n]
    top_logprobs: Array | None = None  # float32 [rows, k + 1, n]
    cumulative_logprobs: Array | None = None  # float32 [rows]: those passed in + all `logprobs`


# Samples from any logits of one layout. It may write to the earlier result that it is given.
Repeatable = Callable[[Array, SampleResult | None], SampleResult]


class SamplerBackend(Protocol):
    """Results are NumPy arrays if `call.logits` is one, and else of its library and device."""

    def sample(self, call: SampleCall) -> SampleResult: ...

    def probs(self, call: SampleCall) -> Array: ...

    def verify(self, call: SampleCall) -> VerifyResult: ...
