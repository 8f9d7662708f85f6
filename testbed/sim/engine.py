"""One replica: it asks a scheduler for plans, has the runner execute them, and keeps their time."""

import sys
from collections import deque
from collections.abc import Callable, Sequence, Sized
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
# Steps that have been executed: when the last ends, when each does, their plan and their result.
Flight = tuple[int, Times, StepPlan, ModelOutput]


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

    @property
    def watched(self) -> int:
        """How many requests need each step's tokens before any later event."""

    def started(self, plan: StepPlan) -> None:
        """The plan has new requests."""

    def take(self, engine: "Engine", outputs: EngineOutputs, ends_ns: Times) -> None:
        """Any tokens in `outputs` are those of the steps that end at `ends_ns`."""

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
        self.preemptions = 0
        self.busy_until_ns = 0  # when the latest step ends
        self._spans = scheduler if isinstance(scheduler, SpanScheduler) else None
        self._most_in_flight = self._spans.steps_in_flight if self._spans else sys.maxsize
        self._affects_others = affects_others or prefill_only
        self._receives = False  # then admitting a request starts a transfer from another replica
        self._flights: deque[Flight] = deque()
        self._blocked: StepPlan | None = None  # it waits for transfers
        self._awake = False  # the clock is going to call
        self._empty_plans = 0  # in a row
        # Every plan needs these.
        self.observers, self._steered = probe.observers, self.steering.jobs
        self._time_span = cost.time_span

    def add(self, requests: Sequence[EngineRequest]) -> None:
        self.load += len(requests)
        if self.observers:
            self.probe.emit(events.Added(self.replica, requests))
        if requests[0].output is not None:
            self._receives = True
            self.clock.fence(self._flights[0][0] if self._flights else self.clock.now)
        if (outputs := self.scheduler.add(requests)) is not None:
            self._report(outputs)
        if not self._awake:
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
            self._wake_at(self.clock.now, STEP_START, self._start_steps)

    def _wake_at(self, time_ns: int, phase: int, action: Callable[[int], None]) -> None:
        is_event = self._affects_others or (self._receives and self.scheduler.queued_tokens() > 0)
        self.clock.wake(time_ns, phase, self.replica, action, is_event)

    # From a plan to steps in flight.

    def _start_steps(self, now: int) -> None:
        flights, plan, self._blocked = self._flights, self._blocked, None
        while True:
            if plan is None:
                if (plan := self.scheduler.schedule(now)) is None:
                    break
                if plan.outputs is not None:
                    self._report(plan.outputs)
                if self.observers:
                    self.probe.emit(events.Planned(self.replica, plan))
            if plan.wait_for and any(map(self.transfers.is_pending, plan.wait_for)):
                self._blocked = plan
                break
            if plan.new:
                self.listener.started(plan)
            if len(plan.slots):
                self._launch(plan, now)
            else:
                self._launch_empty(plan, now)
            if len(flights) >= self._most_in_flight:
                break
            plan = None
        if flights:
            self._wake_at(flights[0][0], STEP_END, self._end_step)
        else:
            self._awake = False

    def _launch(self, plan: StepPlan, now: int) -> None:
        spans, flights, steered = self._spans, self._flights, self._steered
        start_ns = now if now > self.busy_until_ns else self.busy_until_ns
        if steered:
            self.steering.before_execute(plan)
        steps = plan.max_steps if plan.max_steps < self.max_span else self.max_span
        if flights and steps > 1 and any(flights[-1][3].finish.tolist()):
            steps = 1  # the scheduler is about to learn that the batch changes
        ends = np.empty(steps, np.int64)
        steps = self._time_span(
            plan.grown, plan.computed, plan.counts, start_ns, self.clock.horizon(), ends
        )
        if spans is not None:
            spans.reserve(plan, steps)
        try:
            output = self.runner.execute(plan)
        except WrongKvError as error:
            raise self._blame(plan, error) from None
        if steered:
            self.steering.after_execute(plan, output)
        steps, self._empty_plans = output.steps, 0
        ends = ends[:steps]
        if output.missing_drafts is not None:
            rows = plan.computed, plan.counts, plan.grown, output.missing_drafts
            self.cost.retime_span(*rows, ends)
        self.busy_until_ns = end_ns = require_in_range(ends.item(-1), start_ns)
        if spans is not None:
            if flights and steps > 1:
                spans.allocate(plan, steps)
                while flights:
                    self._update(*flights.popleft()[1:])
            spans.commit(plan, output)
        flights.append((end_ns, ends, plan, output))
        if steps > 1 and (self._most_in_flight > 1 or self.listener.watched):
            self.catch_up()
        self.log.add(start_ns, ends, plan, output)
        if self.observers:
            self.probe.emit(events.Scheduled(self.replica, plan, output, ends.tolist()))

    def _launch_empty(self, plan: StepPlan, now: int) -> None:
        self._empty_plans = 0 if plan.outputs else self._empty_plans + 1
        if self._empty_plans > _MOST_EMPTY_PLANS:
            detail = f"replica {self.replica} planned {_MOST_EMPTY_PLANS} empty steps in a row"
            raise InvariantError("makes_progress", detail)
        output = self.runner.execute(plan)
        self.probe.emit(events.Scheduled(self.replica, plan, output, ()))
        end_ns = max(now, self.busy_until_ns)
        self._flights.append((end_ns, np.array([end_ns]), plan, output))

    def _blame(self, plan: StepPlan, error: WrongKvError) -> InvariantError:
        handles = plan.handles[: len(plan.slots)][plan.slots == error.slot].tolist()
        request = self.listener.request_id(handles[0]) if handles else None
        return InvariantError("kv_matches_tokens", str(error), request, error.block)

    def catch_up(self) -> None:
        """Pass on the steps of a span that ended before any event, and leave the rest in flight.

        Until somebody asks, they wait for the span's last step, which saves a call.
        """
        flights = self._flights
        if not flights or flights[-1][3].steps < 2:
            return
        end_ns, ends, plan, output = flights.pop()
        tokens, logprobs, steps = output.tokens, output.logprobs, output.steps
        ended, lines = steps - self._most_in_flight, len(tokens) // steps
        if ended:
            first = logprobs and logprobs.lines(0, ended * lines)
            self.listener.take_span(plan.handles, tokens[: ended * lines], first, ends[:ended])
        if ended < steps - 1:  # two are in flight, and only the last can end a row
            start, stop = ended * lines, (ended + 1) * lines
            own = logprobs and logprobs.lines(start, stop)
            step = ModelOutput(1, tokens[start:stop], np.zeros(len(output.finish), np.int32), own)
            flights.append((ends.item(-2), ends[-2:-1], plan, step))
        own = logprobs and logprobs.lines(-lines, None)
        step = ModelOutput(1, tokens[-lines:], output.finish, own, output.next_drafts)
        flights.append((end_ns, ends[-1:], plan, step))

    # From the end of a step to the client.

    def _end_step(self, now: int) -> None:
        _, ends_ns, plan, output = self._flights.popleft()
        self._update(ends_ns, plan, output)
        while self.prefill_only and (handoff := self.scheduler.hand_over()):
            self.load -= 1
            self.probe.emit(events.HandedOver(self.replica, handoff))
            self.listener.handed_over(self, handoff)
        if self.clock.horizon() > now:  # nothing can come between this step and the next
            self._start_steps(now)
        else:
            self._wake_at(now, STEP_START, self._start_steps)

    def _update(self, ends_ns: Times, plan: StepPlan, output: ModelOutput) -> None:
        if self._steered:
            self.steering.before_update(plan, output)
        outputs = self.scheduler.update(plan, output)
        if output.logprobs and outputs.logprobs is None and outputs.handles is not None:
            outputs.logprobs = _logprobs_of(outputs.handles, plan, output.logprobs)
        if self.observers:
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
            self.preemptions += len(outputs.preempted)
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
