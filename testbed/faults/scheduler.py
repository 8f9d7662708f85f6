"""Wrong parts of the scheduler, where steps in flight, preemption and KV transfers meet."""

import numpy as np

from testbed.core.outputs import EngineOutputs, Transfer
from testbed.core.plan import Ints
from testbed.core.step import ModelOutput, StepPlan
from testbed.scheduler import rows
from testbed.scheduler.drafts import Drafts
from testbed.scheduler.lifecycle import Lifecycle
from testbed.scheduler.loads import Loads
from testbed.scheduler.plan_rows import PlanRows
from testbed.scheduler.request import RequestState
from testbed.scheduler.scheduler import BuiltinScheduler
from testbed.scheduler.windows import Windows


class LoadsUnderStep(Loads):
    """Takes a free block to be unused, though a step in flight may have it still."""

    def start(self, state: RequestState, width: int, tokens: Ints, in_flight: int) -> bool:
        return super().start(state, width, tokens, in_flight=0)


class IgnoresFailedLoads(Loads):
    def transfer_done(self, transfer: Transfer, ok: bool) -> None:
        super().transfer_done(transfer, ok=True)


class AppliesStaleOutput(Lifecycle):
    """The client gets the token, and the request resumes from where it was preempted."""

    def take_stale(self, state: RequestState | None, column: int, output: ModelOutput) -> bool:
        if state is None or output.finish[column]:
            return super().take_stale(state, column, output)
        return False


class KeysBlocksAsItAllocates(BuiltinScheduler):
    """Sound, until a row that has its blocks is withdrawn from the step."""

    def _extend(self, planned: PlanRows) -> None:
        super()._extend(planned)
        self._key_blocks(np.array(planned.views(planned.size)[rows.SLOTS]))


class SlidesPastStepInFlight(Windows):
    def first_queries(self, slots: Ints, steps_in_flight: int) -> Ints:
        return super().first_queries(slots, steps_in_flight=0)


class KeysRejectedDrafts(Drafts):
    """A request that ends has all its tokens keyed, the last over a rejected draft's KV."""

    def settle(
        self, plan: StepPlan, slots: Ints, output: ModelOutput, outputs: EngineOutputs
    ) -> int:
        self._ending = slots[output.finish != 0]
        return super().settle(plan, slots, output, outputs)

    def give_back(self, slots: Ints, lengths: Ints) -> None:
        ends, store = np.isin(slots, self._ending), self.batch.tokens
        self.batch.pool.insert_tokens(slots[ends], store.data, store.starts, 1, store.lengths)
        super().give_back(slots[~ends], lengths[~ends])
