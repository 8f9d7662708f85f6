"""What the scheduler hands to a runner, and what comes back.

A running sequence lives in a *slot*, which is its row in `Sequences` and its table in the pool.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import ArrayLike, NDArray

from testbed.core.errors import InputError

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


# One record a slot, so that a compiled loop takes all of it as one argument.
RECORD = np.dtype(
    [
        ("length", np.int32),  # tokens known: the prompt and the output so far
        ("computed", np.int32),  # tokens whose KV is in the pool
        ("prompt_len", np.int32),
        ("top_k", np.int32),
        ("seed", np.uint64),
        ("temperature", np.float32),
        ("top_p", np.float32),
        ("min_p", np.float32),
        ("plain", np.bool_),
        ("unverified", np.bool_),  # its table holds KV that it did not write and has not checked
    ],
    align=True,
)


class Sequences:
    """The running sequences by slot. The scheduler opens them and the runner advances them."""

    def __init__(self, slots: int) -> None:
        self.records = np.zeros(slots, RECORD)
        self.length: Ints = self.records["length"]
        self.computed: Ints = self.records["computed"]
        self.prompt_len: Ints = self.records["prompt_len"]
        self.unverified: NDArray[np.bool_] = self.records["unverified"]
        self.changed: set[int] = set()  # slots that the runner has not been told of
        self.sampling: list[Sampling] = [Sampling()] * slots
        self.tokens: Ints = np.zeros((slots, 16), np.int32)  # replaced when `open` needs it wider

    def open(
        self,
        slot: int,
        tokens: Ints,
        *,
        prompt_len: int,
        max_len: int,
        computed: int,
        sampling: Sampling,
        seed: int,
    ) -> None:
        """Admit or resume a sequence, whose first `computed` tokens already have KV in its table.

        Output token i is drawn with `seed` at position i. It may grow to `max_len` tokens in all.
        """
        if max_len > self.tokens.shape[1]:
            self._widen(max_len)
        self.tokens[slot, : len(tokens)] = tokens
        self.sampling[slot] = sampling
        self.changed.add(slot)
        self.records[slot] = (
            len(tokens),
            computed,
            prompt_len,
            min(sampling.top_k, 2**31 - 1),
            seed,
            sampling.temperature,
            sampling.top_p,
            sampling.min_p,
            sampling.plain,
            computed > 0,
        )

    def reparent(self, slots: Ints, parents: Ints) -> None:
        """Make each slot a copy of its parent, all at once: a fork or a beam update."""
        moves = [(s, p) for s, p in zip(slots.tolist(), parents.tolist(), strict=True) if s != p]
        before = [(self.known(p).copy(), self.records.item(p), self.sampling[p]) for _, p in moves]
        for (slot, _), (tokens, record, sampling) in zip(moves, before, strict=True):
            self.tokens[slot, : len(tokens)] = tokens
            self.records[slot], self.sampling[slot] = record, sampling
            self.changed.add(slot)

    def append(self, slots: Ints, tokens: Ints) -> None:
        self.tokens[slots, self.length[slots]] = tokens
        self.length[slots] += 1
        self.changed.update(slots.tolist())

    def known(self, slot: int) -> Ints:
        """A view of the prompt and the output so far."""
        return self.tokens[slot, : self.length[slot]]

    def _widen(self, width: int) -> None:
        try:
            wider = np.zeros((len(self.records), max(width, 2 * self.tokens.shape[1])), np.int32)
        except MemoryError as error:
            raise InputError(
                f"{len(self.records)} sequences of {width} tokens do not fit in memory: "
                "lower max_num_seqs or max_tokens"
            ) from error
        for slot in np.flatnonzero(self.length).tolist():  # untouched pages then cost no memory
            wider[slot, : self.length[slot]] = self.known(slot)
        self.tokens = wider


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


@dataclass(slots=True)
class Span:
    """One or more steps over one batch, whose tables the pool has already extended.

    In the first step row i computes its next `counts[i]` tokens, and samples if that is all it
    has. In each later step every row computes and samples one. So `steps` is above 1 only if every
    row samples in the first step and is `plain`, the runner is `multi_step`, and the fields after
    `steps` are empty.
    """

    slots: Ints
    counts: Ints
    steps: int = 1
    # (child, parent) slots. The child has no table yet and samples from its parent's logits.
    forks: Sequence[tuple[int, int]] = ()
    beams: Sequence[BeamGroup] = ()
    poisoned: Sequence[int] = ()  # slots whose logits get a NaN
    forced: Mapping[int, int] | None = None  # slot -> the token that it must emit


@dataclass(slots=True)
class Details:
    """What a step yields besides tokens."""

    logprobs: dict[int, Logprobs] = field(default_factory=dict)  # by slot
    embeddings: dict[int, Floats] = field(default_factory=dict)  # by slot
    candidates: list[Candidates] = field(default_factory=list)  # by group; none if a beam failed


class Output(NamedTuple):
    tokens: Ints  # [steps, rows + forks]: a token as sampled, FAILED or NO_TOKEN
    details: Details | None = None  # None only if every row is plain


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
        """One column of `Output.tokens`. Lanes may read at the same time, but not during `run`."""

    def close(self) -> None: ...


class Runner(Protocol):
    """Carries out spans for one replica. It owns the KV."""

    multi_step: bool  # false if any row may fail, as with a plug-in sampler

    def run(self, span: Span) -> Output:
        """Advance `computed` and append the sampled tokens; the scheduler appends beams' tokens.

        Checks the whole table of a slot that was admitted with hits, forked or transferred, once
        the first step's writes are done, and raises `WrongKvError`.
        """

    def verify(self, slot: int) -> None:
        """Check a whole table before its release or transfer; raises `WrongKvError`."""

    def copy_blocks(self, sources: Ints, targets: Ints, origin: Runner | None = None) -> None:
        """Copy KV between blocks: on write within this pool, or from the replica `origin`."""

    def lane(self) -> Lane: ...
