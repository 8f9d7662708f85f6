"""The seam: a scheduler is a state machine that exchanges values with the engine.

Ours, vLLM's and SGLang's all stand behind it. None sees the clock, the runner or the client.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from testbed.core.outputs import EngineOutputs, Handoff, Transfer
from testbed.core.plan import Ints
from testbed.core.request import EngineRequest
from testbed.core.step import ModelOutput, StepPlan

LONGEST_SPAN = 1024  # steps


class CachedBlock(NamedTuple):
    """What the prefix cache says that a block holds."""

    group: int
    salt: str | None
    prefix: Sequence[int]  # the tokens from position 0 to the last that the block holds


@dataclass(frozen=True)
class SchedulerSnapshot:
    """A copy of a scheduler's state, for checkers. It may be taken between any two calls."""

    waiting: Sequence[int]  # handles, in the order of the queue
    running: Sequence[int]  # handles, in the order in which they get tokens
    # Everyone who owns blocks, by handle: a table for each KV group, and that for each beam.
    tables: Mapping[int, Sequence[Sequence[int]]]
    free: Sequence[int]  # the blocks that can be handed out, whether cached or not
    # By block: its entries in tables plus its holds. None where the engine counts in another way,
    # and then the adapter checks the counts itself.
    refcounts: Sequence[int] | Ints | None = None
    # By block: transfers, deferred frees and all else but tables.
    holds: Sequence[int] | Ints | None = None
    cached: Mapping[int, CachedBlock] | None = None  # by block
    leftovers: Sequence[str] = ()  # the fields that still name a request; asked for only at idle


class Scheduler(ABC):
    """One replica's queue, batch and KV blocks.

    The engine calls `schedule` until it returns None: after each `update`, and after any other
    call if no plan is in flight, once all else of that instant has happened. So the scheduler
    decides how many plans are in flight. Each plan is executed as it comes, and gets its `update`
    when its last step ends, oldest first. Every other method may be called at any time.
    """

    num_slots: int  # a plan's slots lie below this
    recomputes_failed_handoffs = False  # otherwise the request fails, and its client may retry

    @abstractmethod
    def add(self, requests: Sequence[EngineRequest]) -> EngineOutputs | None:
        """Queue the samples of one request, which have the same prompt."""

    @abstractmethod
    def abort(self, handles: Sequence[int]) -> EngineOutputs | None:
        """Stop requests that have no `Finished` yet. It may come now or in any later output."""

    @abstractmethod
    def schedule(self, now_ns: int) -> StepPlan | None:
        """The next plan, or None to wait for an update, a request or a transfer."""

    @abstractmethod
    def update(self, plan: StepPlan, output: ModelOutput) -> EngineOutputs:
        """Take the last step of `output`, for the oldest plan in flight. Pass on all its tokens."""

    @abstractmethod
    def snapshot(self) -> SchedulerSnapshot: ...

    # What routers see.

    @abstractmethod
    def usage(self) -> tuple[int, int, int]:
        """The blocks that are used, cached but unused, and free."""

    @abstractmethod
    def cached_tokens(self, request: EngineRequest) -> int:
        """How many of the request's tokens the prefix cache holds. It changes nothing."""

    @abstractmethod
    def queued_tokens(self) -> int:
        """The tokens that the waiting requests have: their prompts, and any output."""

    # Each of the rest is called only if the engine's kind has the feature named.

    def transfer_done(self, transfer: Transfer, ok: bool) -> EngineOutputs | None:
        """`tiers` and `prefill`: a transfer has ended. Each that was started does so once."""
        raise NotImplementedError

    def hand_over(self) -> Handoff | None:
        """`prefill`: give up a request that has its first token. Called after each update."""
        raise NotImplementedError

    def release_handoff(self, handle: int) -> None:
        """`prefill`: the decode replica has the KV, or will never ask for it."""
        raise NotImplementedError

    def reset_cache(self, preempt: bool) -> EngineOutputs | None:
        """`reset_cache`: the result is the `cache_reset` of this output or of a later one."""
        raise NotImplementedError

    def close(self) -> None:  # noqa: B027
        """The run is over, or has failed."""


class SpanScheduler(Scheduler):
    """One whose plans may allow several steps, and get their blocks once the engine has chosen.

    The engine cuts a span so that no event can come before its last steps. So those before take
    effect at once, in `commit`, and only the last `steps_in_flight` get an `update` each.
    """

    steps_in_flight: int

    @abstractmethod
    def reserve(self, plan: StepPlan, steps: int) -> None:
        """Find blocks for up to `steps` steps, and lower `plan.max_steps` to those that fit."""

    @abstractmethod
    def allocate(self, plan: StepPlan, steps: int) -> None:
        """Take the reserved blocks of the steps that ran, before older plans are updated."""

    @abstractmethod
    def commit(self, plan: StepPlan, output: ModelOutput) -> None:
        """`allocate` if that is due, take the steps that get no `update`, and key full blocks."""
