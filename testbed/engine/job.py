"""The unit that is scheduled: one sample of one attempt at a request, or its whole beam search."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from testbed.core.plan import Ints, Sampling
from testbed.core.request import Request

if TYPE_CHECKING:
    from testbed.engine.beam_search import BeamSearch

NO_TOKENS: Ints = np.zeros(0, np.int32)
Ending = tuple[str, str]  # an outcome and its reason


@dataclass(frozen=True, slots=True)
class Settings:
    """A request's options in the form that the hot path wants. Requests share them."""

    options: Any  # as in the scenario
    sampling: Sampling
    n: int
    jobs: range  # a beam search is one job, however many beams it returns
    beam_width: int  # 0 without beam search
    priority: int
    salt: str | None
    timeout_ns: int | None
    watched: bool  # every token has to be looked at before the next step is planned
    text: bool  # the output is decoded
    refusal: str | None  # why such a request cannot be served


class Job:
    """The front end writes the first two groups of fields, and the scheduler the third."""

    __slots__ = (
        *("handle", "group", "request", "settings", "sample", "seed", "max_tokens", "search"),
        *("call", "closed", "transcript", "forced", "mishaps"),
        *("engine", "ended", "cancelled", "queued", "slot", "slots", "rows", "tokens"),
        *("leader", "siblings", "transfer"),
        *("first_token_ns", "cached_tokens", "transferred_tokens", "preemptions"),
    )

    def __init__(
        self, handle: int, group: int, request: Request, settings: Settings, sample: int, seed: int
    ) -> None:
        self.handle = handle  # never used again
        self.group = group  # shared by the samples of one attempt
        self.request = request
        self.settings = settings
        self.sample = sample
        self.seed = seed
        self.max_tokens = request.max_tokens  # or less, where the model's context ends first
        self.search: BeamSearch | None = None

        self.call: Any = None
        self.closed = False  # the client is no longer listening
        self.transcript: Any = None  # of a watched job
        self.forced: int | None = None  # the token that it must emit next
        self.mishaps: tuple[str, ...] = ()  # scenario events that lie in wait, such as nan_logits

        self.engine: Any = None
        self.ended = False
        self.cancelled = False
        self.queued = False
        self.slot = -1  # its first row in `Sequences`, while that is open
        self.slots: Sequence[int] = ()  # all that it has reserved
        self.rows = 0  # how many of them have a table
        self.tokens: Ints | None = None  # the prompt and the output so far, while it has no slot
        self.leader: Job | None = None  # the sample that computes the prompt, until the fork
        self.siblings: Sequence[Job] = ()
        self.transfer: Any = None  # KV that waits on another replica
        self.first_token_ns = -1
        self.cached_tokens = -1  # until its first admission
        self.transferred_tokens = 0
        self.preemptions = 0

    def known_tokens(self) -> Ints:
        """The prompt and the output so far, of a job that has no slot."""
        if self.tokens is None:
            self.tokens = self.request.prompt()
        return self.tokens

    def progress(self) -> tuple[Ints, int]:
        """The output of the steps that have ended, and when its first token came."""
        if self.slot >= 0:
            return self.engine.scheduler.progress(self, self.engine.clock.now)
        if self.tokens is None:
            return NO_TOKENS, -1
        return self.tokens[self.request.prompt_len :].copy(), self.first_token_ns

    # What policies see: core.policy.RequestView.

    @property
    def id(self) -> str:
        return self.request.id

    @property
    def arrival_ns(self) -> int:
        return self.request.arrival_ns

    @property
    def priority(self) -> int:
        return self.settings.priority

    @property
    def prompt_len(self) -> int:
        return self.request.prompt_len

    @property
    def output_tokens(self) -> int:
        return len(self.search.beams[0] if self.search else self.progress()[0])
