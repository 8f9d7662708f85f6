"""Lets the scheduler that shares its `Sequences` drive the model runner, until it makes plans."""

from __future__ import annotations

from typing import Any

import numpy as np

from testbed.core.plan import Details, Ints, Logprobs, Output, Sequences, Span
from testbed.core.step import NewRequest, StepPlan
from testbed.runners import create_runner


class SpanRunner:
    def __init__(
        self, model: Any, sequences: Sequences, pool: Any, backend: str, **options: Any
    ) -> None:
        sizes = len(sequences.records), pool.num_blocks, pool.block_size
        self.inner = create_runner(model, *sizes, backend, stops=False, **options)
        self._sequences, self._pool = sequences, pool
        self.multi_step, self.lane = self.inner.multi_step, self.inner.lane

    def run(self, span: Span) -> Output:
        sequences, slots = self._sequences, span.slots
        columns = [*slots.tolist(), *(child for child, _ in span.forks)]
        new = [self._new(slot) for slot in sequences.changed.intersection(columns)]
        sequences.changed.difference_update(columns)
        plan = StepPlan(
            slots, sequences.computed[slots], span.counts, self._pool, span.steps, new=new
        )
        plan.forks, plan.beams, plan.poisoned, plan.forced = (
            span.forks,
            span.beams,
            span.poisoned,
            span.forced,
        )
        output = self.inner.execute(plan)
        details = Details({}, output.embeddings or {}, list(output.candidates))
        sequences.computed[slots] += span.counts + output.steps - 1
        for column, slot in enumerate(columns):
            tokens, start = output.tokens[:, column], sequences.length[slot]
            if tokens[0] >= 0:
                sequences.tokens[slot, start : start + len(tokens)] = tokens
                sequences.length[slot] += len(tokens)
                if output.logprobs and sequences.sampling[slot].logprobs:
                    sampled, top, values = (part[0, column].tolist() for part in output.logprobs)
                    n = sum(token >= 0 for token in top)
                    details.logprobs[slot] = Logprobs(sampled, tuple(top[:n]), tuple(values[:n]))
        return Output(output.tokens, details)

    def _new(self, slot: int) -> NewRequest:
        sequences, record = self._sequences, self._sequences.records[slot]
        sizes = int(record["prompt_len"]), 2**31 - 1, int(record["computed"])
        return NewRequest(
            slot, sequences.known(slot), *sizes, sequences.sampling[slot], record["seed"]
        )

    def verify(self, slot: int) -> None:
        if slot in self._sequences.changed:
            self.inner.states.open(self._new(slot))
        self.inner.verify(slot, self._pool)

    def copy_blocks(self, sources: Ints, targets: Ints, origin: Any = None) -> None:
        self.inner.write_blocks(targets, (origin or self).inner.read_blocks(np.asarray(sources)))


make_runner = SpanRunner
