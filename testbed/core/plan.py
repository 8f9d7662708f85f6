"""What a model and a sampler are, and how a request asks them for tokens."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import ArrayLike, NDArray

Ints = NDArray[np.int32]
Floats = NDArray[np.float32]

FAILED = -1  # in place of a token: the sampler failed this row
NO_TOKEN = -2  # in place of a token: unfinished prefill, a beam or an embedding


@dataclass(frozen=True)
class Sampling:
    """How one request turns logits into tokens. Requests with equal settings may share one."""

    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    filter_order: str = "top_k_first"
    algorithm: str = "inverse_cdf"
    logprobs: str | None = None  # "raw" or "processed"
    top_logprobs: int = 0
    logit_bias: tuple[tuple[int, float], ...] = ()
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    no_repeat_ngram_size: int = 0
    allowed_tokens: tuple[int, ...] | None = None
    min_tokens: int = 0
    end_tokens: tuple[int, ...] = ()  # banned until `min_tokens` are out, and then they stop it
    stop_sequences: tuple[tuple[int, ...], ...] = ()
    guided: tuple[str, str] | None = None  # json_schema, regex or choice, and its text or JSON
    beam: bool = False  # yields `Candidates` in place of a token
    embedding: bool = False  # yields a vector in place of a token

    @cached_property
    def edits_logits(self) -> bool:
        return bool(
            self.logit_bias
            or self.repetition_penalty != 1.0
            or self.presence_penalty
            or self.frequency_penalty
            or self.no_repeat_ngram_size
            or self.allowed_tokens is not None
            or (self.min_tokens and self.end_tokens)
        )

    @cached_property
    def plain(self) -> bool:
        """Only temperature and filters: the row can neither fail nor stop early."""
        return not (
            self.edits_logits
            or self.end_tokens
            or self.stop_sequences
            or self.guided
            or self.logprobs
            or self.top_logprobs
            or self.beam
            or self.embedding
            or self.filter_order != "top_k_first"
            or self.algorithm != "inverse_cdf"
        )


class BeamGroup(NamedTuple):
    """The live beams of one request, all of which reach their last token in this step."""

    slots: Ints
    scores: Floats
    keep: int  # how many candidates to return


class Candidates(NamedTuple):
    """The best continuations of a group, best first; ties go to the lower beam, then token."""

    scores: Floats
    beams: Ints  # indices into the group's slots
    tokens: Ints


class Logprobs(NamedTuple):
    logprob: float
    top_tokens: tuple[int, ...]
    top_logprobs: tuple[float, ...]


class WrongKvError(Exception):
    """A slot's table leads to KV that does not belong to its tokens."""

    def __init__(self, slot: int, position: int, block: int) -> None:
        super().__init__(slot, position, block)
        self.slot, self.position, self.block = slot, position, block

    def __str__(self) -> str:
        return f"block {self.block} holds the wrong KV for position {self.position}"


class Model(Protocol):
    """A language model apart from any pool, so that replicas and the reference can share it."""

    @property
    def vocab_size(self) -> int: ...

    @property
    def end_tokens(self) -> tuple[int, ...]: ...

    @property
    def special_tokens(self) -> frozenset[int]:
        """Those that `skip_special_tokens` keeps out of the text."""

    @property
    def kv_groups(self) -> tuple[Any, ...]:
        """Of `KVGroup`."""

    @property
    def max_length(self) -> int | None:
        """The most tokens of prompt and output together."""

    @property
    def has_text(self) -> bool:
        """False without a tokenizer: `encode` and `decode` then raise `InputError`."""

    def encode(self, text: str) -> list[int]: ...

    def decode(self, tokens: Sequence[int]) -> str: ...

    def logits(self, tokens: ArrayLike) -> Floats:
        """The row that follows `tokens`, worked out alone: no pool, no table and no kernel."""

    def embedding(self, tokens: ArrayLike) -> Floats:
        """The embedding of `tokens`, worked out alone."""


class Sampler(Protocol):
    """Anything with the signature of `testbed.sample`; it returns tokens or a result like ours."""

    def __call__(self, logits: Any, **parameters: Any) -> Any: ...


class Lane(Protocol):
    """One dispatch worker's way to the last span's tokens: on a GPU, a CUDA stream of its own."""

    def read(self, column: int) -> Ints:
        """One column of `ModelOutput.tokens`. Lanes may read together, but not during a plan."""

    def close(self) -> None: ...
