"""The rows of the plans in flight, in buffers that are used in turn."""

from collections.abc import Callable
from functools import cache, partial

import numpy as np

from testbed.core.plan import Ints
from testbed.core.pool import Int64s
from testbed.scheduler import rows
from testbed.scheduler.batch import RunningBatch


class PlanRows:
    def __init__(self, running: RunningBatch, max_model_len: int) -> None:
        num_slots, pool = len(running.state), running.pool
        self.batch = batch = np.zeros((3, num_slots), np.int32)
        self.handles = handles = np.zeros(num_slots, np.int64)
        # The slots, counts, starts and handles of the first rows. Making views each time is slow.
        self.views: Callable[[int], tuple[Ints, Ints, Ints, Int64s]] = cache(
            lambda size: (batch[0, :size], batch[1, :size], batch[2, :size], handles[:size])
        )
        self._slots, self._counts, self._starts, self._handles = (
            line.data for line in (*batch, handles)
        )
        limits = np.array([pool.num_blocks, running.num_groups, pool.block_size, max_model_len])
        self.fill = partial(
            rows.fill_batch, limits, running.order, running.state, running.tokens.lengths,
            batch, handles,
        )  # fmt: skip
        self.size = 0
        self.budget = 0  # tokens left in the step
        self.max_steps = 1  # for how many steps the scheduler would make the same choices
        self.extended = 0  # rows whose tables have room for the first step

    def add(self, slot: int, handle: int, start: int, count: int) -> None:
        """A row that has its blocks, as have all before it."""
        row = self.size
        self._slots[row], self._counts[row] = slot, count
        self._starts[row], self._handles[row] = start, handle
        self.size = self.extended = row + 1
        self.budget -= count

    def remove(self, slot: int, width: int) -> bool:
        """Take out the `width` rows that begin with `slot`, if they are in, with their tokens."""
        slots, _, _, _ = self.views(self.size)
        if slot not in slots:
            return False
        at = slots.tolist().index(slot)
        self.budget += self._counts[at] * width
        self.size -= width
        self.extended -= width
        self.batch[:, at : self.size] = self.batch[:, at + width : self.size + width]
        self.handles[at : self.size] = self.handles[at + width : self.size + width]
        return True
