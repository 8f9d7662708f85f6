"""One replica: it asks a scheduler for plans, has the runner execute them, and keeps their time."""

import sys
from collections import deque
from collections.abc import Sequence, Sized
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from testbed.core import events
from testbed.core.errors import InvariantError
from testbed.core.outputs import PREFILL, EngineOutputs, Handoff, StepLogprobs, Transfer
from testbed.core.plan import Ints, WrongKvError
from testbed.core.probe import Probe
from testbed.core.request import EngineRequest
from testbed.core.scheduler import LONGEST_SPAN, Scheduler, SpanScheduler
from testbed.core.step import ModelOutput, ModelRunner, StepPlan
from testbed.sim.clock import STEP_END, STEP_START, Clock, require_in_range
from testbed.sim.cost import Cost
from testbed.sim.step_log import StepLog
from testbed.sim.transfers import Source, Transfers

_MOST_EMPTY_PLANS = 1000

Times = NDArray[np.int64]
Flight = tuple[Times, StepPlan, ModelOutput]  # a step that has been executed, and when it ends


class Steering(Protocol):
    """The host's say in a step, for the few requests that need it."""

    @property
    def jobs(self) -> Sized:
        """Those requests. Without any, the engine calls none of the methods."""

    def before_execute(self, plan: StepPlan) -> None: ...

    def after_execute(self, plan: StepPlan, output: ModelOutput) -> None: ...

    def before_update(self, plan: StepPlan, output: ModelOutput) -> None: ...


class Listener(Protocol):
    """The layer above an engine."""

    @property
    def steering(self) -> Steering: ...

    def started(self, plan: StepPlan) -> None:
        """The plan has new requests."""

    def take(self, engine: "Engine", outputs: EngineOutputs, ends_ns: Times) -> None:
        """Any tokens in `outputs` are those of the step that ends at `ends_ns[0]`."""

    def take_span(
        self, handles: NDArray[np.int64], tokens: Ints, logprobs: StepLogprobs | None, ends: Times
    ) -> None:
        """The tokens of steps that end before any event, and in which nothing else happens."""

    def handed_over(self, engine: "Engine", handoff: Handoff) -> None: ...

    def source_of(self, handle: int) -> Source | None:
        """Where a prefill replica holds the request's KV, unless it has given up on that."""

    def fails(self, transfer: Transfer) -> bool:
        """Whether the scenario has asked for that."""

    def transferred(self, transfer: Transfer, ok: bool) -> None:
        """A transfer from a prefill replica has ended."""

    def request_id(self, handle: int) -> str | None: ...


class Engine:
    """A plan is executed as it is made, and its result is held back until its step ends.

    A span holds only steps that start before the next event. So an event finds everything as it
    would be after stepping one by one.
    """

    def __init__(
        self,
        scheduler: Scheduler,
        runner: ModelRunner,
        transfers: Transfers,
        cost: Cost,
        clock: Clock,
        log: StepLog,
        probe: Probe,
        listener: Listener,
        max_span: int | None = None,
        prefill_only: bool = False,
        affects_others: bool = False,  # by any step, as when the client waits for an answer
    ) -> None:
        self.scheduler, self.runner, self.transfers, self.cost = scheduler, runner, transfers, cost
        self.clock, self.log, self.probe, self.listener = clock, log, probe, listener
        self.steering = listener.steering
        self.replica, self.prefill_only = log.replica, prefill_only
        self.max_span = min(max_span or LONGEST_SPAN, LONGEST_SPAN) if runner.multi_step else 1
        self.load = 0  # requests that have not finished
        self.busy_until_ns = 0  # when the latest step ends
        self._spans = scheduler if isinstance(scheduler, SpanScheduler) else None
        self._most_in_flight = self._spans.steps_in_flight if self._spans else sys.maxsize
        self._affects_others = affects_others or prefill_only
        self._receives = False  # then admitting a request starts a transfer from another replica
        self._flights: deque[Flight] = deque()
        self._blocked: StepPlan | None = None  # it waits for transfers
        self._awake = False  # the clock is going to call
        self._empty_plans = 0  # in a row
        self._ends = np.zeros(LONGEST_SPAN, np.int64)

    def add(self, requests: Sequence[EngineRequest]) -> None:
        self.load += len(requests)
        if self.probe.observers:
            self.probe.emit(events.Added(self.replica, requests))
        if requests[0].output is not None:
            self._receives = True
            self.clock.fence(max(self._next_end_ns(), self.clock.now))
        if outputs := self.scheduler.add(requests):
            self._report(outputs)
        self.wake()

    def abort(self, handle: int) -> None:
        self.probe.emit(events.Aborted(self.replica, [handle]))
        self._report(self.scheduler.abort([handle]))
        self.wake()

    def reset_cache(self, preempt: bool) -> None:
        self._report(self.scheduler.reset_cache(preempt))
        self.wake()

    def release_handoff(self, handle: int) -> None:
        self.scheduler.release_handoff(handle)
        self.wake()

    def wake(self) -> None:
        if not self._awake:
            self._awake = True
            self._wake_at(self.clock.now, STEP_START)

    def _wake_at(self, time_ns: int, phase: int) -> None:
        is_event = self._affects_others or (self._receives and self.scheduler.queued_tokens() > 0)
        action = self._end_step if phase == STEP_END else self._start_steps
        self.clock.wake(time_ns, phase, self.replica, action, is_event)

    def _next_end_ns(self) -> int:
        return self._flights[0][0].item() if self._flights else 0

    # From a plan to steps in flight.

    def _start_steps(self, now: int) -> None:
        flights = self._flights
        while len(flights) < self._most_in_flight:
            if plan := self._blocked:
                self._blocked = None
            elif (plan := self.scheduler.schedule(now)) is None:
                break
            else:
                if plan.outputs:
                    self._report(plan.outputs)
                if self.probe.observers:
                    self.probe.emit(events.Planned(self.replica, plan))
            if plan.wait_for and any(t.held or t in self.transfers.open for t in plan.wait_for):
                self._blocked = plan
                break
            if plan.new:
                self.listener.started(plan)
            if len(plan.slots):
                self._launch(plan, now)
            else:
                self._launch_empty(plan, now)
        if flights:
            self._wake_at(flights[0][0].item(), STEP_END)
        else:
            self._awake = False

    def _launch(self, plan: StepPlan, now: int) -> None:
        spans, flights, ends, steered = self._spans, self._flights, self._ends, self.steering.jobs
        start_ns = now if now > self.busy_until_ns else self.busy_until_ns
        if steered:
            self.steering.before_execute(plan)
        steps = plan.max_steps if plan.max_steps < self.max_span else self.max_span
        if flights and steps > 1 and flights[-1][2].finish.any():
            steps = 1  # the scheduler is about to learn that the batch changes
        steps = self.cost.time_grown_span(
            plan.grown, plan.computed, plan.counts, len(plan.slots),
            steps, start_ns, self.clock.horizon(), ends,
        )  # fmt: skip
        if spans:
            spans.reserve(plan, steps)
        try:
            output = self.runner.execute(plan)
        except WrongKvError as error:
            raise self._blame(plan, error) from None
        if steered:
            self.steering.after_execute(plan, output)
        ends = ends[: output.steps].copy()
        self.busy_until_ns, self._empty_plans = require_in_range(ends.item(-1), start_ns), 0
        if spans:
            self._commit(spans, plan, output, ends)
        else:
            flights.append((ends, plan, output))
        self.log.add(start_ns, ends, plan, output)
        if self.probe.observers:
            self.probe.emit(events.Scheduled(self.replica, plan, output, ends.tolist()))

    def _launch_empty(self, plan: StepPlan, now: int) -> None:
        self._empty_plans = 0 if plan.outputs else self._empty_plans + 1
        if self._empty_plans > _MOST_EMPTY_PLANS:
            detail = f"replica {self.replica} planned {_MOST_EMPTY_PLANS} empty steps in a row"
            raise InvariantError("makes_progress", detail)
        output = self.runner.execute(plan)
        self.probe.emit(events.Scheduled(self.replica, plan, output, ()))
        self._flights.append((np.array([max(now, self.busy_until_ns)]), plan, output))

    def _blame(self, plan: StepPlan, error: WrongKvError) -> InvariantError:
        handles = plan.handles[: len(plan.slots)][plan.slots == error.slot].tolist()
        request = self.listener.request_id(handles[0]) if handles else None
        return InvariantError("kv_matches_tokens", str(error), request, error.block)

    def _commit(
        self, spans: SpanScheduler, plan: StepPlan, output: ModelOutput, ends: Times
    ) -> None:
        """Let the steps that end before any event take effect now, and put the rest in flight."""
        steps, flights = output.steps, self._flights
        spans.allocate(plan, steps)
        if steps == 1:
            spans.commit(plan, output, 0)
            return flights.append((ends, plan, output))
        while flights:
            self._update(*flights.popleft())
        tokens, logprobs = output.tokens, output.logprobs
        ended, lines = steps - spans.steps_in_flight, len(tokens) // steps
        spans.commit(plan, output, ended)
        if ended:
            first = logprobs and logprobs.lines(0, ended * lines)
            self.listener.take_span(plan.handles, tokens[: ended * lines], first, ends[:ended])
        if ended < steps - 1:  # two are in flight, and only the last can end a row
            start, stop = ended * lines, (ended + 1) * lines
            own = logprobs and logprobs.lines(start, stop)
            step = ModelOutput(1, tokens[start:stop], np.zeros_like(output.finish), own)
            flights.append((ends[-2:-1], plan, step))
        own = logprobs and logprobs.lines(-lines, None)
        step = ModelOutput(1, tokens[-lines:], output.finish, own, output.next_drafts)
        flights.append((ends[-1:], plan, step))

    # From the end of a step to the client.

    def _end_step(self, now: int) -> None:
        self._update(*self._flights.popleft())
        while self.prefill_only and (handoff := self.scheduler.hand_over()):
            self.load -= 1
            self.probe.emit(events.HandedOver(self.replica, handoff))
            self.listener.handed_over(self, handoff)
        if self.clock.horizon() > now:  # nothing can come between this step and the next
            self._start_steps(now)
        else:
            self._wake_at(now, STEP_START)

    def _update(self, ends_ns: Times, plan: StepPlan, output: ModelOutput) -> None:
        if self.steering.jobs:
            self.steering.before_update(plan, output)
        outputs = self.scheduler.update(plan, output)
        if output.logprobs and outputs.logprobs is None and outputs.handles is not None:
            outputs.logprobs = _logprobs_of(outputs.handles, plan, output.logprobs)
        if self.probe.observers:
            self.probe.emit(events.Updated(self.replica, plan, outputs))
        self._take(outputs, ends_ns)

    def _report(self, outputs: EngineOutputs | None) -> None:
        if outputs is not None:
            self.probe.emit(events.Reported(self.replica, outputs))
            self._take(outputs, np.array([self.clock.now]))

    def _take(self, outputs: EngineOutputs, ends_ns: Times) -> None:
        if outputs.copies or outputs.preempted or outputs.transfers:
            for pairs in outputs.copies:
                self.runner.copy_blocks(pairs)
            self.log.preemptions += len(outputs.preempted)
            for transfer in outputs.transfers:
                self.probe.emit(events.TransferStarted(self.replica, transfer))
                self.transfers.start(transfer, self.end_transfer)
        self.load -= len(outputs.finished)
        self.listener.take(self, outputs, ends_ns)

    def end_transfer(self, transfer: Transfer, ok: bool = True) -> None:
        """Called by its link, or earlier to fail it."""
        if transfer not in self.transfers.open:
            return
        listener, remote = self.listener, transfer.tier == PREFILL
        source = listener.source_of(transfer.handle) if remote else None
        ok &= not self.transfers.open.pop(transfer) and not listener.fails(transfer)
        ok &= source is not None or not remote
        if ok:
            self.transfers.copy(transfer, source)
        self.probe.count("transfer" if ok else "transfer_failed")
        self.log.recorder.add_transfer(self.replica, transfer, self.clock.now, ok)
        self.probe.emit(events.TransferEnded(self.replica, transfer, ok))
        self._report(self.scheduler.transfer_done(transfer, ok))
        if remote:
            listener.transferred(transfer, ok)
        self.wake()


def _logprobs_of(handles: NDArray[np.int64], plan: StepPlan, found: StepLogprobs) -> StepLogprobs:
    """For a scheduler that passes on only tokens: the step's logprobs, in its order of columns."""
    column_of = {handle: column for column, handle in enumerate(plan.handles.tolist())}
    columns = [column_of.get(handle, 0) for handle in handles.tolist()]
    parts: list[np.ndarray] = [np.ascontiguousarray(part[:, columns]) for part in found]
    return StepLogprobs(*parts)
