"""How our scheduler's requests enter, are preempted and end."""

from collections.abc import Sequence

import numpy as np

from testbed.core import events
from testbed.core.outputs import EngineOutputs, Finished
from testbed.core.plan import NO_TOKEN
from testbed.core.probe import Probe
from testbed.core.scheduler import SchedulerSnapshot
from testbed.core.step import ModelOutput
from testbed.kv.connector import KVConnector
from testbed.scheduler.batch import RunningBatch
from testbed.scheduler.queue import WaitingQueue
from testbed.scheduler.request import FINISHED, RUNNING, WAITING, RequestState


class Lifecycle:
    """Moves requests between the queue and the batch, and writes what it does into `outputs`."""

    def __init__(
        self,
        replica: int,
        batch: RunningBatch,
        queue: WaitingQueue,
        connector: KVConnector,
        probe: Probe,
    ) -> None:
        self.replica, self.batch, self.queue = replica, batch, queue
        self.pool, self.connector, self.probe = batch.pool, connector, probe
        self.requests: dict[int, RequestState] = {}  # by handle
        self.outputs = EngineOutputs()  # of the scheduler's call under way
        self.aborted: dict[RequestState, bool] = {}  # not yet dropped; True if that is due
        self.forking: list[RequestState] = []  # leaders and beam groups that sample in flight
        self.recomputing: RequestState | None = None  # a preempted beam group; blocks admission

    def add(self, states: Sequence[RequestState], widest: int) -> None:
        """Queue the samples of a request. Up to `widest` of them share one prefill."""
        for state in states:
            self.requests[state.handle] = state
        if len(states) == 1:
            return self.queue.push(states[0])
        for first in range(0, len(states), widest):
            leader, *siblings = states[first : first + widest]
            leader.siblings = siblings
            for state in siblings:
                state.leader = leader
            self.queue.push(leader)

    def admit(self, state: RequestState, width: int, hits: tuple[int, ...]) -> None:
        """It leaves the queue with its table, and takes `width` slots."""
        self.queue.admit(state)
        self.batch.take_slots(state, width)
        if not state.cached:
            state.cached = hits
        elif hits[0]:
            self.probe.count("resume_with_hits")
        if self.probe.observers:
            self.probe.emit(events.Admitted(self.replica, state.handle, hits[0]))

    def preempt(self, state: RequestState) -> None:
        """Free a request's blocks and queue it first, unless the whole pool is too small for it."""
        in_prefill = self.batch.computed(state) < state.prompt_len
        if not state.search:
            state.tokens = self.batch.known(state).copy()
        if self._outgrew(state):
            return
        if self.connector.tiers:
            self.store(state)
        self.free(state)
        self.probe.count("preemption")
        if in_prefill:
            self.probe.count("preempted_in_prefill")
        self.outputs.preempted = [*self.outputs.preempted, state.handle]
        self.probe.emit(events.Preempted(self.replica, state.handle))
        self.queue.push(state, first=True)

    def take_stale(self, state: RequestState | None, column: int, output: ModelOutput) -> bool:
        """The column of a request that left the batch in flight. Returns whether it ends.

        One that was preempted keeps its token, and one that has ended gets no more.
        """
        tokens = output.tokens[:, column]
        if state is None:
            self.probe.count("output_dropped")
            self.outputs.tokens = np.array(self.outputs.tokens)
            self.outputs.tokens[:, column] = NO_TOKEN
            return False
        if len(tokens := tokens[tokens >= 0]):
            self.probe.count("output_after_preemption")
            state.tokens = np.concatenate([state.known_tokens(), tokens])
            self.queue.tokens += len(tokens)
        if output.finish[column] or state.length() >= state.prompt_len + state.request.max_tokens:
            return True
        self._outgrew(state)
        return False

    def drop(self, state: RequestState) -> None:
        """End an aborted request, unless a fork still needs it."""
        leader = state.leader
        if state not in self.aborted or (leader or state) in self.forking:
            return
        if state.siblings:  # it has to compute the prompt for them
            self.aborted[state] = False
            return
        if state.status in (WAITING, RUNNING):
            self.probe.count("abort_running" if state.slots else "abort_waiting")
        self.finish(state, Finished(state.handle, "aborted"))
        if leader:
            leader.siblings = [sibling for sibling in leader.siblings if sibling is not state]
            if leader.slots:
                self.batch.give_back_slots(leader, keep=len(leader.slots) - 1)
            self.drop(leader)

    def finish(self, state: RequestState, finished: Finished) -> None:
        outputs = self.outputs
        outputs.finished = [*outputs.finished, finished]
        if self.connector.tiers:
            self.store(state)
        self.forget(state)

    def store(self, state: RequestState) -> None:
        """Send a request's KV to the tiers as it leaves the batch, before it can be evicted."""
        if state.status is RUNNING and state.rows and (written := self.batch.written(state)):
            tokens = self.batch.known(state)[: written + 1]
            stores = self.connector.store(state.handle, state.slots[0], tokens, state.request.salt)
            self.outputs.transfers = [*self.outputs.transfers, *stores]

    def forget(self, state: RequestState) -> None:
        self.free(state)
        state.status = FINISHED
        del self.requests[state.handle]
        self.aborted.pop(state, None)

    def free(self, state: RequestState) -> None:
        if state.status is WAITING:
            self.queue.remove(state)
        else:
            self.batch.free(state)
        if state is self.recomputing:
            self.recomputing = None

    def blocks(self, state: RequestState) -> int:
        """The blocks that a request that does not run needs for its next step."""
        if state.search:
            in_each_group = state.search.blocks(state.prompt_len, self.pool.block_size)
            return self.batch.num_groups * in_each_group
        return self.batch.blocks_needed(state.length())

    def snapshot(self) -> SchedulerSnapshot:
        pool, states = self.pool.snapshot(), self.requests.values()
        groups = self.batch.num_groups
        kept = {
            "requests": self.requests,
            "slots": len(self.batch.free_slots) < len(self.batch.state),
            "transfers": self.connector.holds_anything(),
        }
        return SchedulerSnapshot(
            waiting=[state.handle for state in self.queue.in_order()],
            running=[state.handle for state in self.batch.running()],
            tables={
                state.handle: [
                    pool.tables[slot * groups + group]
                    for slot in state.slots[: state.rows]
                    for group in range(groups)
                ]
                for state in states
                if state.rows
            },
            free=pool.free_order.tolist(),
            refcounts=pool.refcounts,
            holds=pool.holds,
            leftovers=[name for name, any_kept in kept.items() if any_kept],
        )

    def _outgrew(self, state: RequestState) -> bool:
        if (blocks := self.blocks(state)) <= self.pool.num_blocks:
            return False
        self.probe.count("outgrew_pool")
        reason = f"it outgrew the pool: it needs {blocks} blocks of {self.pool.num_blocks}"
        self.finish(state, Finished(state.handle, "error", reason))
        return True
