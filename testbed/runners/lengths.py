"""The `lengths` model in a runner. It has no KV, and so is the same on every back end."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from testbed.backends.cpu_model import blank_logprobs, layout, spans
from testbed.core.batch import Batch
from testbed.core.outputs import StepLogprobs
from testbed.core.plan import FAILED, Floats, Ints
from testbed.core.step import ModelOutput, StepPlan
from testbed.models.lengths import LengthsModel
from testbed.runners.runner import Runner
from testbed.runners.sampler import Draw
from testbed.runners.states import RequestStates


class LengthsRunner(Runner):
    """Capacity studies spend their time on plans of plain rows, so those take one compiled call."""

    def _run(self, plan: StepPlan) -> ModelOutput:
        if self._proposer or plan.forks or plan.poisoned or plan.forced:
            return super()._run(plan)
        states, size = self.states, len(plan.slots)
        tokens, finish = np.empty((plan.max_steps, size), np.int32), np.empty(size, np.int32)
        if not spans.run_plain_lengths(
            plan.slots, plan.computed, plan.counts, states.records,
            states.history.data, states.history.extents, states.vocab, tokens, finish,
        ):  # fmt: skip
            return super()._run(plan)
        self.last_tokens = tokens
        return ModelOutput(plan.max_steps, tokens, finish)


class LengthsWithoutKv:
    """Both a `PagedModel` and a `HostSampler`. A token is certain, so its logprob is 0."""

    def __init__(self, model: LengthsModel, states: RequestStates) -> None:
        self._model, self._states, self._vocab = model, states, model.vocab_size
        self._poisoned: set[int] = set()  # slots

    def run(self, batch: Batch) -> tuple[Ints, StepLogprobs | None]:
        out = np.empty((batch.lines, batch.columns), np.int32)
        spans.run_lengths(batch.rows, batch.drafts, batch.places, self._vocab, out)
        if not batch.flags & layout.LOGPROBS:
            return out, None
        logprobs = blank_logprobs(*out.shape, batch.top_logprobs)
        listed = np.flatnonzero(batch.rows["top_logprobs"][: batch.columns])
        logprobs.top_tokens[:, listed, :1] = out[:, listed, None]
        logprobs.top_logprobs[:, listed, :1] = 0
        return out, logprobs

    def logits(self, batch: Batch, wanted: Sequence[int]) -> Floats:
        """Only beams have any."""
        self._poisoned = set(batch.rows["slot"][batch.rows["poisoned"] != 0].tolist())
        logits = np.zeros((len(batch.rows), min(self._vocab, 256)), np.float32)
        for row in wanted:
            if self._states.sampling[slot := batch.rows["slot"][row]].beam:
                poisoned = slot in self._poisoned
                logits[row] = np.nan if poisoned else self._model.logits(self._states.tokens(slot))
        return logits

    def embedding(self, batch: Batch, row: int) -> Floats:
        return self._model.embedding(self._states.tokens(batch.rows["slot"][row]))

    def draw(
        self,
        logits: Any,
        draws: Sequence[Draw],
        place: int,
        forced: Mapping[int, int],
        tokens: Ints,
        logprobs: StepLogprobs | None,
    ) -> None:
        for column, slot, _ in draws:
            token = forced.get(slot, self.foresee(logits, slot, place))
            tokens[place, column] = FAILED if slot in self._poisoned else token
            if logprobs and self._states.sampling[slot].top_logprobs:
                logprobs.top_tokens[place, column, 0] = token
                logprobs.top_logprobs[place, column, 0] = 0

    def verify(self, logits: Any, draws: Sequence[Draw], *_: Any) -> Sequence[Draw]:
        """Without logits, all rows are drawn place by place."""
        return draws

    def foresee(self, logits: Any, slot: int, place: int) -> int:
        record = self._states.records[slot]
        position = int(self._states.history.lengths[slot] - record["prompt_len"]) + place
        return int(self._model.tokens(record["seed"], 1, position)[0])

    def check(self, batch: Batch) -> None:
        """There is no KV to be wrong."""

    def copy_blocks(self, pairs: Ints) -> None:
        """There is no KV to copy."""

    def read_blocks(self, blocks: Ints) -> NDArray[np.uint32]:
        return np.zeros((len(blocks), 0), np.uint32)

    def write_blocks(self, blocks: Ints, kv: NDArray[np.uint32]) -> None:
        """There is no KV to copy."""
