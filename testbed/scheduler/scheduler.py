"""Continuous batching as in vLLM: running rows first, then admissions, preempting by recompute."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np

from testbed.core.errors import InvariantError
from testbed.core.outputs import EngineOutputs, Finished, Handoff, Transfer
from testbed.core.plan import FAILED, Ints
from testbed.core.policy import PreemptionPolicy, ReplicaView, RequestView
from testbed.core.pool import ONE_A_STEP, OutOfBlocks
from testbed.core.request import EngineRequest
from testbed.core.scheduler import LONGEST_SPAN, SchedulerSnapshot, SpanScheduler
from testbed.core.step import FINISHED_ERROR, FINISHED_STOP, ModelOutput, StepPlan
from testbed.scheduler import rows
from testbed.scheduler.drafts import Drafts
from testbed.scheduler.forks import Forking
from testbed.scheduler.lifecycle import Lifecycle
from testbed.scheduler.loads import Loads
from testbed.scheduler.plan_rows import PlanRows
from testbed.scheduler.request import FINISHED, RUNNING, RequestState
from testbed.scheduler.windows import Windows

ROW_FAILED = "the sampler failed its row: NaN, +inf or no token left"

Endings = dict[RequestState, Finished]


@dataclass(frozen=True, slots=True)
class Config:
    max_num_seqs: int
    max_num_batched_tokens: int
    steps_in_flight: int = 1
    # As in version 1, a row that preempts another in its step gets that one's tokens.
    takes_victims_tokens: bool = False
    max_model_len: int = rows.ENDLESS

    def num_slots(self) -> int:
        """Every running sequence takes a token of some step in flight."""
        return min(self.max_num_seqs, self.max_num_batched_tokens * self.steps_in_flight)


class BuiltinScheduler(SpanScheduler):
    def __init__(
        self,
        config: Config,
        lifecycle: Lifecycle,
        preemption: PreemptionPolicy,
        loads: Loads,
        forks: Forking,
        drafts: Drafts | None = None,
        windows: Windows | None = None,
    ) -> None:
        self.config, self.lifecycle, self.preemption = config, lifecycle, preemption
        self.loads, self.forks = loads, forks
        self.drafts, self.windows = drafts, windows
        self.batch, self.queue, self.pool = lifecycle.batch, lifecycle.queue, lifecycle.pool
        self.connector, self.probe = lifecycle.connector, lifecycle.probe
        self.num_slots, self.steps_in_flight = config.num_slots(), config.steps_in_flight
        self.widest = min(config.max_num_seqs, config.max_num_batched_tokens)  # group in a step
        self.in_flight = 0  # steps
        self._budget = config.max_num_batched_tokens
        self._stores_handoffs = bool(self.connector.tiers) and not self.batch.runs_ahead
        self._drafts_end_spans = bool(drafts and drafts.ends_spans)
        self._has_features = bool(drafts or windows or self.steps_in_flight > 1)
        # Of the next plan, and of the one that may then be in flight.
        self._rows, self._other_rows = (PlanRows(self.batch, config.max_model_len) for _ in "ab")
        self._extended = 0  # rows of the latest plan whose tables have room for its first step
        self._no_outputs = EngineOutputs()  # replaced once a plan has used it
        self._usage = np.zeros((LONGEST_SPAN, 3), np.int64)
        self._zeros = cache(lambda size: np.zeros(size, np.int32))
        self._noted = np.zeros(self.num_slots, np.int32)
        self._reserved: Ints | None = None  # the counts of a span whose blocks are not yet taken

    # Requests come and go.

    def add(self, requests: Sequence[EngineRequest]) -> EngineOutputs | None:
        states = [*map(RequestState, requests)]
        if reason := self.refusal(states[0]):
            self.probe.count("never_fits")
            return EngineOutputs(
                finished=[Finished(r.handle, "rejected", reason) for r in requests]
            )
        self.lifecycle.add(states, self.widest)
        return None

    def refusal(self, state: RequestState) -> str | None:
        """Why a new request can never run here."""
        if (blocks := self.batch.blocks_needed(state.length())) > self.pool.num_blocks:
            return f"the prompt needs {blocks} blocks of {self.pool.num_blocks}"
        if state.search and state.search.width > self.widest:
            return f"{state.search.width} beams, but a step takes {self.widest} sequences"
        return None

    def abort(self, handles: Sequence[int]) -> EngineOutputs | None:
        self.lifecycle.outputs = outputs = EngineOutputs()
        for handle in handles:
            if state := self.lifecycle.requests.get(handle):
                if self.in_flight and state.status is RUNNING:
                    self.probe.count("abort_in_flight")
                self.lifecycle.aborted[state] = True
                # A synchronous engine hears of it once its step has ended.
                if not self.in_flight or self.steps_in_flight > 1:
                    self.lifecycle.drop(state)
        return outputs

    # Planning a step.

    def schedule(self, now_ns: int) -> StepPlan | None:
        batch, queue, planned = self.batch, self.queue, self._rows
        if self.in_flight >= self.steps_in_flight or not (batch.order or queue.size):
            return None
        self.lifecycle.outputs = outputs = self._no_outputs
        planned.size = planned.extended = 0
        planned.budget, planned.max_steps = self._budget, rows.ENDLESS
        blocks_sufficed = self._schedule_running(planned) if batch.order else True
        if queue.size and (blocks_sufficed or not (batch.order or self.in_flight)):
            self._schedule_waiting(planned, now_ns)

        slots, counts, starts, handles = planned.views(planned.size)
        plan = StepPlan(slots, starts, counts, self.pool, planned.max_steps, handles, ONE_A_STEP)
        if outputs.preempted or outputs.finished or outputs.transfers:
            plan.outputs, self._no_outputs = outputs, EngineOutputs()
        elif not planned.size:
            return None
        plan.running = len(batch.order)
        if self._has_features or batch.forking or batch.beam_updates:
            self._plan_features(plan)
        if batch.new:
            plan.new, batch.new = batch.new, []
        plan.waiting, self._extended = queue.size, planned.extended
        self.in_flight += 1
        return plan

    def _plan_features(self, plan: StepPlan) -> None:
        """What forks, beams, drafts, windows and a step in flight add to a plan."""
        batch = self.batch
        if self.lifecycle.forking or self.loads.behind_step:  # that step will change the batch
            plan.max_steps = 1
        if batch.forking:
            self.forks.plan(plan)
            plan.running += len(plan.forks)
        if self.drafts and len(plan.slots):
            self.drafts.plan(plan)
        if self.windows and len(plan.slots) and plan.max_steps > 1:
            self.windows.limit(plan)
        if batch.beam_updates:
            plan.beam_updates, batch.beam_updates = batch.beam_updates, []
        self._rows, self._other_rows = self._other_rows, self._rows

    def _schedule_running(self, planned: PlanRows) -> bool:
        """Returns whether admissions may follow: nobody was preempted, or lacks a block."""
        batch, at, first_budget, sufficed = self.batch, 0, planned.budget, True
        if self.windows is not None:
            self.windows.slide(self.in_flight)
        while True:
            start = at
            at, planned.size, planned.budget, steps = planned.fill(
                at, planned.size, planned.budget, first_budget, self.pool.usage()[0]
            )
            if steps:
                if steps < planned.max_steps:
                    planned.max_steps = steps
                if planned.extended or self.queue.size:  # or else `reserve` does it in one call
                    self._extend(planned)
                return sufficed
            planned.max_steps = 1
            self._extend(planned)
            if self.connector.stores:  # their blocks will be free soon
                self.probe.count("waited_for_store")
                return False
            victim, needy = self.victim(), batch.requests[batch.order[at]]
            if victim in self.lifecycle.forking:
                return False
            first_budget = planned.budget if at > start else min(first_budget, planned.budget)
            if batch.order.index(victim.slots[0]) < at:
                at -= victim.rows
                if planned.remove(victim.slots[0], victim.rows):
                    self.probe.count("preempted_in_batch")
            if victim is needy or self.config.takes_victims_tokens:
                first_budget = planned.budget
            self.lifecycle.preempt(victim)
            sufficed &= victim.status is FINISHED

    def _extend(self, planned: PlanRows) -> None:
        first, planned.extended = planned.extended, planned.size
        if first < planned.size:
            slots, counts, _, _ = planned.views(planned.size)
            if first:
                slots, counts = slots[first:], counts[first:]
            self.pool.extend(slots, counts)

    def victim(self) -> RequestState:
        running = self.batch.running()
        at = self.preemption.victim([self._running_view(state) for state in running])
        if not isinstance(at, int | np.integer) or not 0 <= at < len(running):
            detail = f"victim() gave {at!r}, which is no index into {len(running)} requests"
            raise InvariantError("victim_is_running", detail)
        return running[at]

    def _running_view(self, state: RequestState) -> RequestView:
        known, salt = self.batch.known(state), state.request.salt
        output = len(state.search.beams[0]) if state.search else len(known) - state.prompt_len
        return RequestView(state.request, output, lambda: self.pool.lookup(known, salt))

    def _schedule_waiting(self, planned: PlanRows, now_ns: int) -> None:
        queue, batch, keyed = self.queue, self.batch, not planned.size
        while queue.size and batch.free_slots and self.lifecycle.recomputing is None:
            if not planned.budget:
                planned.max_steps = 1
                break
            if not keyed:  # what this step computes can be hit by what it admits
                self._key_blocks(planned.views(planned.size)[0])
                keyed = True
            if queue.ranks:
                state = queue.best_ranked(ReplicaView(self, len(self.lifecycle.requests), now_ns))
            else:
                state = queue.head()
            width = state.search.width if state.search else 1 + len(state.siblings)
            if width > len(batch.free_slots):
                break
            try:
                self.admit(state, width, planned)
            except OutOfBlocks as refusal:
                # Plain decoding only takes blocks, but it may fill some that this request hits.
                if refusal.short <= self.steps_in_flight or self.drafts or self.windows:
                    planned.max_steps = 1
                break
        if queue.ranks and queue.size and batch.free_slots:  # the next step may rank otherwise
            planned.max_steps = 1

    def admit(self, state: RequestState, width: int, planned: PlanRows) -> None:
        """Start a waiting request or its load, or raise `OutOfBlocks`."""
        tokens, search, spare = state.known_tokens(), state.search, 0
        may_load = self.connector.tiers or state.request.output is not None
        if search and search.beams[0]:  # first what all beams share; `Beams` does the rest
            trunk = search.beams[0][: search.next_split(0)]
            tokens = np.concatenate([tokens, np.array(trunk, np.int32)])
            spare = self.lifecycle.blocks(state) - self.batch.blocks_needed(len(tokens))
        elif may_load and self.loads.start(state, width, tokens, self.in_flight):
            return
        slot = self.batch.free_slots[-1]
        hit = self.pool.admit(slot, tokens, state.request.salt, planned.budget, spare)
        self.lifecycle.admit(state, width, (hit,))
        self.batch.start(state, tokens, hit)
        if search and search.beams[0]:
            self.probe.count("beam_resumed")
            self.lifecycle.recomputing = state
        count, steps = len(tokens) - hit, state.prompt_len + state.request.max_tokens - len(tokens)
        if count > planned.budget:
            count, steps = planned.budget, 1
        if not self.batch.fields[slot, rows.RUNS_AHEAD]:
            planned.max_steps = 1
        elif steps < planned.max_steps:
            planned.max_steps = steps
        planned.add(slot, state.handle, hit, count)

    # The blocks of a span.

    def reserve(self, plan: StepPlan, steps: int) -> None:
        owed = self._zeros(len(plan.slots)) if self._extended else plan.counts
        if steps > 1 and (self.batch.may_stop or self._drafts_end_spans):
            # Steps that do not run must evict nothing.
            plan.max_steps = self.pool.reserve(plan.slots, owed, steps, self._usage, plan.grown)
            self._reserved = owed
        else:
            plan.max_steps = self.pool.extend_span(plan.slots, owed, steps, self._usage, plan.grown)
        plan.usage = self._usage

    def allocate(self, plan: StepPlan, steps: int) -> None:
        if self._reserved is not None:
            self.pool.extend_span(plan.slots, self._reserved, steps, self._usage, plan.grown)
            self._reserved = None

    def commit(self, plan: StepPlan, output: ModelOutput) -> None:
        slots, store, steps, pool = plan.slots, self.batch.tokens, output.steps, self.pool
        if self._reserved is not None:
            self.allocate(plan, steps)
        ended = steps - self.steps_in_flight if steps > 1 else 0
        while rows.launch(
            slots, plan.counts, steps, ended, output.tokens,
            self.batch.state, store.data, store.extents,
        ):  # fmt: skip
            store.reserve(slots, len(output.tokens))
        self.in_flight += steps - ended - 1
        if self.drafts is not None:
            self.drafts.launched(plan, output)
        pool.insert_tokens(slots, store.data, store.starts, steps, store.lengths, plan.grown)
        if self.windows is not None:
            self.windows.launched(plan, steps, self._usage)
        plan.shared_blocks = pool.shared_blocks()

    def _key_blocks(self, slots: Ints) -> None:
        """Only known tokens count, so no draft gets a key before it has been accepted."""
        store = self.batch.tokens
        self.pool.insert_tokens(slots, store.data, store.starts, 1, store.lengths)

    # Taking a step's result.

    def update(self, plan: StepPlan, output: ModelOutput) -> EngineOutputs:
        lifecycle = self.lifecycle
        self.in_flight -= 1
        lifecycle.outputs = outputs = EngineOutputs(
            (), plan.handles, output.tokens, output.logprobs
        )
        finished = self._take_tokens(plan, output) if output.steps else None
        if plan.native:
            self.forks.finish_step(plan, output, finished or {})
        elif finished:
            for state, how in finished.items():
                lifecycle.finish(state, how)
        if lifecycle.aborted:
            for state in [state for state, due in lifecycle.aborted.items() if due]:
                lifecycle.drop(state)
        if self.loads.behind_step:
            self.loads.send()
        if self._stores_handoffs:
            for state in self.loads.prefilled():
                lifecycle.store(state)
        return outputs

    def _take_tokens(self, plan: StepPlan, output: ModelOutput) -> Endings | None:
        batch, store, slots = self.batch, self.batch.tokens, plan.slots
        if plan.forks:
            slots = np.append(slots, np.array(plan.forks, np.int32)[:, 0])
        while (count := rows.take_step(
            slots, plan.handles, output.tokens, output.steps, output.finish,
            batch.state, store.data, store.extents, self._noted,
        )) < 0:  # fmt: skip
            store.reserve(slots, len(output.tokens))
        outputs = self.lifecycle.outputs
        if self.drafts and self.drafts.settle(plan, slots, output, outputs):
            self.probe.count("draft_rejected")
        if outputs.accepted or self.steps_in_flight > 1:
            self._key_late_tokens()
        if output.embeddings is not None:
            owners = dict(zip(slots.tolist(), plan.handles.tolist(), strict=True))
            outputs.embeddings = {owners[slot]: each for slot, each in output.embeddings.items()}
        return self._endings(plan, output, count) if count else None

    def _key_late_tokens(self) -> None:
        """Accepted drafts, and the input of a step planned ahead, were unknown as it started."""
        batch, store = self.batch, self.batch.tokens
        order: Sequence[int] = batch.order
        if aborted := self.lifecycle.aborted:  # as in vLLM, which drops their output
            order = [slot for slot in order if not aborted.get(batch.requests[slot])]
        slots = np.array(order, np.int32)
        self.pool.insert_tokens(slots, store.data, store.starts, 1, store.lengths - 1)

    def _endings(self, plan: StepPlan, output: ModelOutput, count: int) -> Endings:
        """Of the columns that `take_step` has noted, in row order, since that orders the pool."""
        finished, lifecycle = {}, self.lifecycle
        for at in range(count):
            column = self._noted.item(at)
            state = lifecycle.requests.get(plan.handles.item(column))
            running = state is not None and state.status is RUNNING
            ends = running or lifecycle.take_stale(state, column, output)
            if not ends or state is None or state.search is not None:
                continue
            if (finish := output.finish.item(column)) == FINISHED_ERROR:
                if FAILED in output.tokens[:, column]:  # or else the host has failed it
                    self.probe.count("row_failed")
                finished[state] = Finished(state.handle, "error", ROW_FAILED)
            else:
                outcome = "stop" if finish == FINISHED_STOP else "length"
                finished[state] = Finished(state.handle, outcome)
        return finished

    # KV that moves.

    def transfer_done(self, transfer: Transfer, ok: bool) -> None:
        self.loads.transfer_done(transfer, ok)

    def hand_over(self) -> Handoff | None:
        return self.loads.hand_over()

    def release_handoff(self, handle: int) -> None:
        self.connector.release_handoff(handle)

    # What others may see.

    def usage(self) -> tuple[int, int, int]:
        return self.pool.usage()

    def cached_tokens(self, request: EngineRequest) -> int:
        return self.pool.lookup(request.tokens(), request.salt)

    def queued_tokens(self) -> int:
        return self.queue.tokens

    def snapshot(self) -> SchedulerSnapshot:
        return self.lifecycle.snapshot()
