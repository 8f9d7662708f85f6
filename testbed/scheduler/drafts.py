"""Speculative decoding: a row's drafts take slots like tokens, and those rejected go back."""

from typing import Any

import numpy as np

from testbed.core.acceptance import right_drafts
from testbed.core.outputs import EngineOutputs
from testbed.core.plan import Ints
from testbed.core.step import ModelOutput, Speculation, StepPlan
from testbed.scheduler.batch import RunningBatch
from testbed.scheduler.rows import (
    COMPUTED,
    DRAFTS,
    HANDLE,
    LIMIT,
    PENDING,
    PROMPT_LEN,
    RUNS_AHEAD,
    SEED,
    loop,
)

_LONGEST_SPAN = 128


class Drafts:
    """With two steps in flight, a step is planned as if the last had accepted all of its drafts."""

    def __init__(
        self,
        speculation: Speculation,
        batch: RunningBatch,
        budget: int,
        max_model_len: int,
        steps_in_flight: int,
    ) -> None:
        self.batch, self.budget, self.max_model_len = batch, budget, max_model_len
        self.most, self.placeholders = speculation.draft_tokens, steps_in_flight > 1
        # A span's blocks depend on what is accepted. That is known ahead for the seeded proposer.
        # For n-grams it is taken to be nothing, and the runner ends the span if that is wrong.
        self.ends_spans = not speculation.acceptance
        self._acceptance = np.array(speculation.acceptance or [0] * self.most, np.float64)
        self._in_spans = not (self.placeholders or batch.groups)
        self._drafted = self._accepted = 0  # in steps of a span that get no update
        self._rejections = np.empty((2, len(batch.state)), np.int32)

    def plan(self, plan: StepPlan) -> None:
        """Say how many of each row's tokens are drafts, and how the rows grow in a span."""
        size, steps = len(plan.slots), min(plan.max_steps, _LONGEST_SPAN)
        if not self._in_spans or size * (1 + self.most) > self.budget:
            steps = 1
        plan.drafts, grown = np.empty(size, np.int32), np.empty((steps, size), np.int32)
        plan.max_steps = _plan(
            plan.slots, plan.counts, self.batch.state, self.batch.tokens.lengths,
            self._acceptance, self.max_model_len, plan.drafts, grown,
        )  # fmt: skip
        if plan.max_steps > 1:
            plan.grown = grown

    def launched(self, plan: StepPlan, output: ModelOutput) -> None:
        """Follows `rows.launch`, which has counted one token a step."""
        drafted, accepted = _launched(
            plan.slots, plan.drafts, plan.grown, output.steps, output.missing_drafts,
            self.most, self.placeholders, self.batch.state,
        )  # fmt: skip
        self._drafted += drafted
        self._accepted += accepted

    def settle(
        self, plan: StepPlan, slots: Ints, output: ModelOutput, outputs: EngineOutputs
    ) -> int:
        """Follows `rows.take_step`. Returns how many rows have had drafts rejected."""
        rejections = self._rejections
        proposed = np.full_like(slots, self.most) if self.placeholders else output.next_drafts
        count, drafted, accepted = _settle(
            slots, plan.handles, plan.drafts, output.tokens, output.steps, proposed,
            self.batch.state, rejections,
        )  # fmt: skip
        if count:
            self.give_back(rejections[0, :count], rejections[1, :count])
        outputs.drafted, outputs.accepted = self._drafted + drafted, self._accepted + accepted
        self._drafted = self._accepted = 0
        return count

    def give_back(self, slots: Ints, lengths: Ints) -> None:
        self.batch.pool.truncate(slots, lengths)


@loop
def _plan(
    slots: Any,
    counts: Any,
    state: Any,
    known: Any,
    acceptance: Any,
    max_model_len: int,
    drafts: Any,
    grown: Any,
) -> int:
    """Returns the steps up to the first that ends a row, or has no room for all of its drafts."""
    steps, most = len(grown), len(acceptance)
    for row, slot in enumerate(slots):
        first_end, length = state[slot, COMPUTED] + counts[row], known[slot]
        drafts[row] = scheduled = max(first_end - length - state[slot, PENDING], 0)
        grown[0, row], step = 0, 1
        while step < steps:
            position = length - state[slot, PROMPT_LEN]
            length += 1 + right_drafts(state[slot, SEED], position, scheduled, acceptance)
            if length >= state[slot, LIMIT] or length + most >= max_model_len:
                break
            grown[step, row], scheduled, step = length + most - first_end, most, step + 1
        steps = step
    return steps


@loop
def _launched(
    slots: Any,
    drafts: Any,
    grown: Any,
    steps: int,
    missing: Any,
    most: int,
    placeholders: bool,
    state: Any,
) -> tuple[int, int]:
    """Leaves the last step's `drafts`. Returns those drafted and accepted in the steps before.

    A draft that was missing had its slot all the same, and gives it back like a rejected one.
    """
    drafted, accepted = 0 if missing is None else -missing.sum(), 0
    for row, slot in enumerate(slots):
        if steps > 1:
            state[slot, COMPUTED] += grown[steps - 1, row] - (steps - 1)
            drafted += drafts[row] + (steps - 2) * most
            accepted += grown[steps - 1, row] - (steps - 1) - most + drafts[row]
            drafts[row] = most
        if state[slot, RUNS_AHEAD]:
            state[slot, PENDING] += drafts[row]
        state[slot, DRAFTS] = most if placeholders and state[slot, PENDING] else 0
    return drafted, accepted


@loop
def _settle(
    slots: Any,
    handles: Any,
    drafts: Any,
    tokens: Any,
    steps: int,
    proposed: Any,
    state: Any,
    rejections: Any,
) -> tuple[int, int, int]:
    """Lists the slots that lose drafts, with their new lengths. Returns how many, and the drafts
    verified and accepted.
    """
    count = drafted = accepted = 0
    for column, slot in enumerate(slots):
        scheduled, emitted = drafts[column] if column < len(drafts) else 0, 0
        for line in range(len(tokens) - len(tokens) // steps, len(tokens)):
            emitted += tokens[line, column] >= 0
        kept = max(emitted - 1, 0)
        drafted, accepted = drafted + scheduled, accepted + kept
        if state[slot, HANDLE] != handles[column] or not emitted:
            continue
        state[slot, PENDING] = max(state[slot, PENDING] - scheduled, 0)
        state[slot, DRAFTS] = proposed[column]
        if kept < scheduled:
            state[slot, COMPUTED] -= scheduled - kept
            rejections[0, count], rejections[1, count] = slot, state[slot, COMPUTED]
            count += 1
    return count, drafted, accepted
