"""When blocks behind a sliding window are freed: before each step, once no step can read them."""

import numpy as np

from testbed.core.plan import Ints
from testbed.core.pool import Int64s
from testbed.core.step import StepPlan
from testbed.scheduler import rows
from testbed.scheduler.batch import RunningBatch


class Windows:
    def __init__(self, batch: RunningBatch, steps_in_flight: int) -> None:
        self.batch, self.pool, self.lag = batch, batch.pool, steps_in_flight - 1
        self._computed = batch.state[:, rows.COMPUTED]
        self._in_flight = np.zeros_like(self._computed)  # by slot: its tokens in the last step

    def slide(self, steps_in_flight: int) -> None:
        """Before a step is planned. As in vLLM, a row whose last step is in flight is left."""
        slots, state = np.array(self.batch.order, np.int32), self.batch.state
        if steps_in_flight:
            has_more = self.batch.tokens.lengths[slots] + 1 < state[slots, rows.LIMIT]
            slots = slots[has_more | (state[slots, rows.PENDING] == 0)]
        self.pool.slide(slots, self.first_queries(slots, steps_in_flight))

    def first_queries(self, slots: Ints, steps_in_flight: int) -> Ints:
        """The earliest position of each slot that a step in flight or to come may compute."""
        positions = self._computed[slots]
        if steps_in_flight:
            positions = np.maximum(positions - self._in_flight[slots], 0)
        return positions.astype(np.int32)

    def limit(self, plan: StepPlan) -> None:
        """A span's steps must agree on how many blocks are shared, and on how far each lags."""
        if self.lag and plan.counts.max() > 1:
            plan.max_steps = 1
        elif self.pool.shared_blocks():
            last = plan.computed + plan.counts - 1 - self.lag
            plan.max_steps = self.pool.steps_while_shared(
                plan.slots, last, min(plan.max_steps, 2**30)
            )

    def launched(self, plan: StepPlan, steps: int, usage: Int64s) -> None:
        """The plan's blocks have been taken and keyed. Free what its later steps would have."""
        if steps > 1:
            last = plan.computed + plan.counts + (steps - 2 - self.lag)
            self.pool.slide_span(plan.slots, last, steps, usage)
        if self.lag:
            self._in_flight[:] = 0
            self._in_flight[plan.slots] = plan.counts
