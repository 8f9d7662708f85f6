"""What a scheduler hands to a model runner, and what comes back.

A running sequence lives in a *slot*: a small number that names its tokens and its block tables.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from testbed.core.outputs import NO_HANDLES, EngineOutputs, StepLogprobs, Transfer
from testbed.core.plan import BeamGroup, Candidates, Floats, Ints, Lane, Sampling
from testbed.core.pool import ONE_A_STEP

NULL_BLOCK = -1  # in a block table: a block that lies behind the window, or was never given

# Why a row ended in a plan.
RUNNING, FINISHED_LENGTH, FINISHED_STOP, FINISHED_ERROR = range(4)


class KVGroup(NamedTuple):
    """Layers that share a block table."""

    window: int = 0  # a query at p reads p - window + 1 to p; 0 is full attention
    block_size: int = 0  # 0 is that of the tables; no group's is larger


class Speculation(NamedTuple):
    draft_tokens: int
    acceptance: tuple[float, ...] | None = None  # for each place; None is n-gram lookup


class BlockTables(Protocol):
    """Token p of a slot's group g is in `tables[starts[slot * groups + g] + p // block_size]`."""

    num_blocks: int
    block_size: int

    @property
    def tables(self) -> Ints: ...

    @property
    def starts(self) -> NDArray[np.int64]: ...


@dataclass(slots=True)
class NewRequest:
    """Opens a slot, whatever it held. Output token i is drawn with `seed` at position i."""

    slot: int
    tokens: Ints  # the prompt, and the output so far
    prompt_len: int
    max_len: int  # of prompt and output together
    computed: int  # tokens whose KV its tables hold already
    sampling: Sampling
    seed: int
    handle: int = -1  # of its `EngineRequest`
    # The prompt tokens that it found on the device and in each tier. Without it, all of `computed`
    # is from the device. Only a request's first counts.
    cached: tuple[int, ...] = ()


class BeamUpdate(NamedTuple):
    """All at once, each slot becomes a copy of its parent and gains a token."""

    slots: Ints
    parents: Ints
    tokens: Ints


@dataclass(slots=True)
class StepPlan:
    """One or more steps over one batch.

    In the first step row i computes `counts[i]` tokens from `computed[i]` on, and samples if it has
    no more. In each later step it computes the token that it sampled last, and its drafts. So
    `max_steps` is above 1 only if every row samples in the first step. A plan without rows takes
    no time. The scheduler may reuse the arrays once the plan has had its `update`.
    """

    slots: Ints
    computed: Ints  # with drafts in flight it may be too high, and the runner's own count holds
    counts: Ints  # drafts included
    tables: BlockTables
    max_steps: int = 1
    handles: NDArray[np.int64] = field(default_factory=lambda: NO_HANDLES)  # rows, then forks
    # In later steps every row has all its drafts, and row i has `grown[s, i]` more slots by step s.
    # N-gram drafts are taken to be rejected, and the runner ends the span where one is not.
    grown: Ints = field(default_factory=lambda: ONE_A_STEP)
    drafts: Ints | None = None  # how many of `counts` are drafts
    # Applied before the step, in this order.
    beam_updates: Sequence[BeamUpdate] = ()
    new: Sequence[NewRequest] = ()
    copies: Sequence[Ints] = ()  # each is [n, 2]: (source, target) blocks
    # (child, parent) slots. The child is new, has no table and draws from its parent's logits.
    forks: Sequence[tuple[int, int]] = ()
    beams: Sequence[BeamGroup] = ()
    poisoned: Sequence[int] = ()  # slots whose logits get a NaN
    forced: Mapping[int, int] | None = None  # slot -> the token that it must emit
    wrong_drafts: Sequence[int] = ()  # slots whose drafts are all to be rejected

    # The rest is for the engine, and no runner reads it, or `handles`.
    outputs: EngineOutputs | None = None  # what happened as the plan was made
    wait_for: Sequence[Transfer] = ()  # the plan runs once these have ended
    # For the step log, once the step has its blocks.
    running: int = 0
    waiting: int = 0
    shared_blocks: int = 0
    usage: NDArray[np.int64] | None = None  # [steps, 3]: used, cached and free blocks
    native: Any = None  # an adapter's own


@dataclass(slots=True)
class ModelOutput:
    """The columns are the plan's rows, then its forks. A plan ends with a step that ends a row.

    A step has one line of `tokens`, and one more for each place of a draft.
    """

    steps: int
    tokens: Ints  # [lines, columns]: a token, FAILED or NO_TOKEN
    finish: Ints  # by column: RUNNING, or why it ended in the last step
    logprobs: StepLogprobs | None = None
    next_drafts: Ints | None = None  # by column: how many drafts the proposer has for its next step
    embeddings: dict[int, Floats] | None = None  # by slot
    candidates: Sequence[Candidates] = ()  # by beam group; one is empty if a beam failed
    missing_drafts: Ints | None = None  # [steps, rows]: those of a span that n-gram lookup lacked


class ModelRunner(Protocol):
    """Carries out the plans of one replica, in order. It owns the KV and the token history."""

    multi_step: bool  # if so, a plan whose rows are all `plain` runs for all of its `max_steps`

    def execute(self, plan: StepPlan) -> ModelOutput:
        """Raises `WrongKvError` if a row that is new with KV, forked or ending reads wrong KV."""

    def copy_blocks(self, pairs: Ints) -> None:
        """Copy KV at once. `pairs` is [n, 2]: (source, target) blocks."""

    def read_blocks(self, blocks: Ints) -> Any:
        """A copy of the blocks' KV on the host: an array with an entry for each block.

        For the synthetic model, those are the hashes of `SyntheticModel.kv`.
        """

    def write_blocks(self, blocks: Ints, kv: Any) -> None:
        """The inverse of `read_blocks`, on this runner or another of the same model."""

    def spoil_blocks(self, blocks: Ints) -> None:
        """Leave the blocks with KV of no sequence, as a load does that has only begun."""

    def lane(self) -> Lane: ...
