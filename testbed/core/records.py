"""What a run reports as it goes: a row for each step, each sequence and each chunk."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from testbed.core.outputs import Transfer

# Queue and pool counts are those of the step's start, once its blocks have been allocated.
STEP_COLUMNS = (
    "start_ns",
    "end_ns",
    "batch_tokens",
    "running",
    "waiting",
    "used_blocks",
    "cached_blocks",
    "free_blocks",
    "shared_blocks",
    "preemptions",
    "sampled_tokens",
    "token_hash",  # of who sampled which token in this step
)

OUTCOMES = ("length", "stop", "aborted", "timeout", "rejected", "error")


class SequenceRecord(NamedTuple):
    """How one sequence that was asked for ended."""

    id: str  # the caller's
    submission: int  # how many earlier requests had this id
    sample: int
    outcome: str
    reason: str
    arrival_ns: int
    first_token_ns: int  # -1 without a token
    finish_ns: int
    prompt_tokens: int
    cached_tokens: int
    preemptions: int
    replica: int  # -1 if it reached none
    tokens: NDArray[np.int32]
    # Further columns, mostly absent: text, score, logprobs, cumulative_logprob, top_logprobs,
    # embedding, attempts, transferred_tokens.
    extra: dict[str, object] | None = None
    admitted_ns: int = -1  # when its last attempt was first scheduled; -1 if it never was


def by_field(records: Sequence[SequenceRecord]) -> dict[str, Sequence[Any]]:
    """The records' columns."""
    names = SequenceRecord._fields
    columns = zip(*records, strict=True) if records else [()] * len(names)
    return dict(zip(names, columns, strict=True))


class ChunkRecord(NamedTuple):
    """One message to the client."""

    id: str
    submission: int
    sample: int
    time_ns: int
    tokens: list[int]
    text: str | None
    logprobs: list[float] | None
    final: bool
    outcome: str | None  # on the final chunk
    cached_local_tokens: int
    cached_transferred_tokens: int
    attempt: int  # a retry starts the stream again, and the client drops what came before
    cached_tokens_by_tier: dict[str, int] | None = None  # only with tiers


class Recorder(Protocol):
    """Takes the records of a run."""

    def add_steps(self, replica: int, steps: NDArray[np.int64], /) -> None:
        """Take the replica's next rows of `STEP_COLUMNS`. The buffer is reused."""

    def add_sequence(self, record: SequenceRecord, /) -> None: ...

    def add_gaps(self, gaps: NDArray[np.int64], /) -> None:
        """Take rows of (nanoseconds between two chunks of a sequence, how often that was)."""

    def add_chunk(self, chunk: ChunkRecord, /) -> None: ...

    def add_transfer(self, replica: int, transfer: Transfer, end_ns: int, ok: bool, /) -> None: ...
