"""What a scheduler reports: tokens, finished requests, and KV that has to move."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from testbed.core.plan import NO_TOKEN, Floats, Ints

NO_HANDLES: NDArray[np.int64] = np.zeros(0, np.int64)
PREFILL = "prefill"  # in place of a tier's name: the replica that computed the prompt


class StepLogprobs(NamedTuple):
    """Laid out as `ModelOutput.tokens`. Entries of rows that asked for none mean nothing."""

    sampled: Floats  # [lines, columns]
    top_tokens: Ints  # [lines, columns, n]: best first, padded with -1; n is the most asked for
    top_logprobs: Floats

    def lines(self, start: int, stop: int | None) -> StepLogprobs:
        return StepLogprobs(
            self.sampled[start:stop], self.top_tokens[start:stop], self.top_logprobs[start:stop]
        )


class Hypothesis(NamedTuple):
    """A finished beam."""

    score: float  # `logprob` over its length to the power of the length penalty
    logprob: float
    tokens: tuple[int, ...]
    stopped: bool  # by an end token, and not by `max_tokens`


class Finished(NamedTuple):
    """A scheduler's last word on a request. Each gets exactly one, unless it is handed over."""

    handle: int
    outcome: str  # length, stop, aborted, rejected or error
    reason: str = ""  # for rejected and error; the front end words the others
    beams: Sequence[Hypothesis] = ()  # best first


class Handoff(NamedTuple):
    """A request that leaves a prefill replica, which holds its blocks until `release_handoff`."""

    handle: int
    output: Ints  # the tokens that it has emitted
    tables: Sequence[Ints]  # by KV group


@dataclass(slots=True, eq=False)
class Transfer:
    """KV to copy between the device and a tier, over that tier's link.

    It is copied as the transfer ends, in no order with the steps. A load spoils its target blocks
    as it starts, and a transfer that fails copies nothing.
    """

    handle: int  # of the request that it serves, which may have finished; or -1
    direction: Literal["load", "store"]
    tier: str  # a name in `pool.tiers`, or PREFILL
    blocks: Ints  # on the device
    tier_blocks: Ints  # one for each; under PREFILL, places in its group's `Handoff.tables`
    start: int  # it moves the KV of positions `start` to `end - 1`
    end: int
    groups: Ints | None = None  # the KV group of each block; by default all are of the first
    native: object = None  # the scheduler's own
    tokens: int | None = None  # the slots that it moves in all groups, if not `end - start`
    held: bool = False  # the scheduler has yet to start it, and a plan may wait for it already


@dataclass(slots=True)
class EngineOutputs:
    """The engine takes the fields in this order."""

    copies: Sequence[Ints] = ()  # to do at once; each is [n, 2]: (source, target) blocks
    # The tokens that go to the client, by column: [lines, columns], where negative means none.
    handles: NDArray[np.int64] | None = None
    tokens: Ints | None = None
    logprobs: StepLogprobs | None = None  # laid out as `tokens`
    embeddings: Mapping[int, Floats] | None = None  # by handle
    searched: Sequence[int] = ()  # the handles of beam searches that took a step
    preempted: Sequence[int] = ()  # handles
    finished: Sequence[Finished] = ()
    transfers: Sequence[Transfer] = ()  # to start now
    drafted: int = 0  # draft tokens that this step verified
    accepted: int = 0
    cache_reset: bool | None = None  # whether a reset that was asked for took place

    def set_tokens(self, emitted: Mapping[int, Sequence[int]]) -> None:
        """Fill `handles` and `tokens` from lists. A handle with an empty list keeps its column."""
        self.handles = np.fromiter(emitted, np.int64, len(emitted))
        lines = max(map(len, emitted.values()), default=0)
        self.tokens = np.full((max(lines, 1), len(emitted)), NO_TOKEN, np.int32)
        for column, tokens in enumerate(emitted.values()):
            self.tokens[: len(tokens), column] = tokens
