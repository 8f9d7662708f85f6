"""The engines' side of the wire. It knows handles, and no caller's id."""

from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import replace
from numbers import Integral
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from testbed.core import events
from testbed.core.errors import InvariantError
from testbed.core.outputs import PREFILL, EngineOutputs, Handoff, StepLogprobs, Transfer
from testbed.core.plan import Ints
from testbed.core.policy import ReplicaView, RequestView, Router
from testbed.core.request import EngineRequest
from testbed.core.step import ModelRunner, StepPlan
from testbed.serving.job import Ending, Job
from testbed.serving.results import Results
from testbed.serving.steering import Steering
from testbed.sim.engine import Engine, Listener, Times
from testbed.sim.transfers import Source

NO_REPLICA: Ending = ("error", "no replica is alive")


class Callers(Protocol):
    """The front end, as the cluster knows it."""

    def complete(self, job: Job, ending: Ending) -> None: ...

    def fail(self, job: Job, reason: str) -> None: ...


class HeldKv(NamedTuple):
    """What a prefill replica keeps for a job until the transfer has ended."""

    job: Job
    source: Engine
    handoff: Handoff


class Cluster:
    """Routes jobs to engines, and is their `Listener`."""

    def __init__(
        self,
        callers: Callers,
        new_engines: Callable[[Listener], list[Engine]],
        new_router: Callable[[], Router],
        results: Results,
        steering: Steering,
        reads_lanes: bool,
    ) -> None:
        self.callers, self.steering, self.reads_lanes = callers, steering, reads_lanes
        self.outputs, self.streamer, self.buffer = results.outputs, results.streamer, results.buffer
        self.clock, self.probe = results.clock, results.probe
        self.engines = engines = new_engines(self)
        self.jobs: dict[int, Job] = {}  # by handle: those that no engine has finished
        self.held: dict[int, HeldKv] = {}  # by handle
        self.drafted = self.accepted = 0
        self.watched = 0  # jobs with a transcript
        self._decoders = [engine for engine in engines if not engine.prefill_only], new_router()
        self._prefillers = [engine for engine in engines if engine.prefill_only], new_router()

    def close(self) -> None:
        """Let go of the engines, so that their pools and KV need not wait for the collector."""
        self.outputs.dispatcher.close()
        for engine in self.engines:
            engine.scheduler.close()
        self.engines, self._decoders[0][:], self._prefillers[0][:] = [], [], []

    # From the front end.

    def submit(self, jobs: list[Job]) -> None:
        first, requests = jobs[0].engine_request, []
        # A beam search has no first token to hand over, so it runs on one replica throughout.
        hands_over = self._prefillers[0] and not first.beams
        engines, router = self._prefillers if hands_over else self._decoders
        engine = engines[0] if len(engines) == 1 else self._route(first, engines, router)
        for job in jobs:
            self.jobs[job.handle], job.replica = job, -1 if engine is None else engine.replica
            requests.append(job.engine_request)
            if job.transcript is not None:
                self.watched += 1
        if engine is not None:
            return engine.add(requests)
        for job in jobs:
            self._unrouted(job)

    def abort(self, jobs: Sequence[Job]) -> None:
        """What has ended meanwhile is not there to be found."""
        if not any(job.handle in self.jobs for job in jobs):
            self.probe.count("abort_late")
        for job in jobs:
            if job.handle in self.jobs:
                self.engines[job.replica].abort(job.handle)

    def catch_up(self, jobs: Iterable[Job]) -> None:
        """Bring the output buffer up to date, for jobs that end between two of their steps."""
        for job in jobs:
            if job.handle in self.jobs:
                self.engines[job.replica].catch_up()

    def inject(self, job: Job, fault: str) -> None:
        job.faults += (fault,)
        if job.handle in self.jobs and job.admitted_ns >= 0:
            self.steering.jobs[job.handle] = job

    def kill(self, engine: Engine, reason: str) -> None:
        """A replica dies with all that it holds. No new work goes to it."""
        alive = (self._prefillers if engine.prefill_only else self._decoders)[0]
        if engine not in alive:
            return
        alive.remove(engine)
        self.probe.count("replica_died")
        self.probe.emit(events.ReplicaDied(engine.replica))
        for job, source, _ in list(self.held.values()):
            if source is engine and job.handle in self.held:
                transfer = self._transfer_of(job)
                self._release(job.handle)
                if transfer:
                    self.probe.count("prefill_died_in_transfer")
                    self.engines[job.replica].end_transfer(transfer, ok=False)
                self._fail(job, reason)
        for job in list(self.jobs.values()):
            if job.replica == engine.replica and job.handle in self.jobs:
                self._fail(job, reason)

    def _fail(self, job: Job, reason: str) -> None:
        self.callers.fail(job, reason)
        if job.handle in self.jobs:
            self.engines[job.replica].abort(job.handle)

    def _route(
        self, request: EngineRequest, engines: list[Engine], router: Router
    ) -> Engine | None:
        if len(engines) < 2:
            return engines[0] if engines else None
        view = RequestView(request, 0 if request.output is None else len(request.output))
        at = router.route(view, [ReplicaView(e.scheduler, e.load, self.clock.now) for e in engines])
        if not isinstance(at, Integral) or not 0 <= at < len(engines):
            detail = f"route() gave {at!r}, which is no index into {len(engines)} replicas"
            raise InvariantError("route_is_a_replica", detail, request.source.id)
        return engines[at]

    def _unrouted(self, job: Job) -> None:
        self.probe.emit(events.Unrouted(job.handle))
        self._end(job, NO_REPLICA)

    # From the engines.

    def started(self, plan: StepPlan) -> None:
        for new in plan.new:
            job = self.jobs.get(new.handle)
            if job is None:  # an engine may go on for a step with what it has finished
                continue
            settings = job.settings
            if job.admitted_ns < 0:
                job.admitted_ns, job.cached = self.clock.now, new.cached or (new.computed,)
                if not (job.closed or settings.beams):
                    most = new.max_len - new.prompt_len
                    self.buffer.open(job.handle, settings.sampling, most, settings.interval)
            if settings.steered:
                self.steering.follow(job, new)
            elif job.faults:
                self.steering.jobs[job.handle] = job

    def take_span(
        self, handles: NDArray[np.int64], tokens: Ints, logprobs: StepLogprobs | None, ends: Times
    ) -> None:
        self.buffer.append(handles, tokens, logprobs, ends)
        if self.watched:
            self._dispatch(handles, tokens, ends, (), None)

    def take(self, engine: Engine, outputs: EngineOutputs, ends_ns: Times) -> None:
        handles, tokens, endings = outputs.handles, outputs.tokens, None
        if outputs.drafted:
            self.drafted += outputs.drafted
            self.accepted += outputs.accepted
        if outputs.embeddings or outputs.searched or outputs.preempted:
            self._note(outputs, ends_ns.item(-1))
        if handles is not None and tokens is not None and tokens.size:
            self.buffer.append(handles, tokens, outputs.logprobs, ends_ns)
            if self.watched:
                finished = {each.handle for each in outputs.finished}
                runner = engine.runner if self.reads_lanes else None
                endings = self._dispatch(handles, tokens, ends_ns, finished, runner)
        for handle, outcome, reason, beams in outputs.finished:
            if (job := self.jobs.get(handle)) is None:
                detail = f"replica {engine.replica} finished a request that it did not have"
                raise InvariantError("completed_once", f"{detail}, as {outcome}")
            job.beams = beams
            self._end(job, (endings and endings.pop(job, None)) or (outcome, reason))
        if endings:  # the engine cannot know of these
            for job, ending in endings.items():
                self.callers.complete(job, ending)
                self._kill_crashed()
                if job.handle in self.jobs:
                    engine.abort(job.handle)

    def _note(self, outputs: EngineOutputs, now_ns: int) -> None:
        for handle in outputs.preempted:
            if handle in self.jobs:
                self.jobs[handle].preemptions += 1
        embeddings = outputs.embeddings or {}
        for handle in (*embeddings, *outputs.searched):
            if (job := self.jobs.get(handle)) and job.first_token_ns < 0:
                job.first_token_ns, job.embedding = now_ns, embeddings.get(handle)

    def _dispatch(
        self,
        handles: NDArray[np.int64],
        lines: Ints,
        ends_ns: Times,
        finished: Container[int],
        runner: ModelRunner | None,
    ) -> dict[Job, Ending]:
        """Give the watched jobs their tokens and chunks, step by step. Returns those that end."""
        found = enumerate(map(self.jobs.get, handles.tolist()))
        watched = {column: job for column, job in found if job and job.transcript}
        endings: dict[Job, Ending] = {}
        steps = lines.reshape(len(ends_ns), -1, len(handles))
        for tokens, now_ns in zip(steps, ends_ns.tolist(), strict=True):
            firsts = tokens[0].tolist()
            jobs = {c: j for c, j in watched.items() if firsts[c] >= 0 or j.embedding is not None}
            endings |= self.outputs.dispatch(jobs, tokens, runner)
            for job in jobs.values():  # back on one thread, in row order
                transcript = job.transcript
                assert transcript is not None
                if job in endings or job.closed:
                    continue
                if transcript.stop and transcript.stop.kind != "stop_token":
                    endings[job] = "stop", ""
                elif self.streamer.listened_to and job.handle not in finished:
                    self.streamer.update(job, transcript, now_ns)
                    if self.streamer.crashed:
                        self._kill_crashed()
        return endings

    def _end(self, job: Job, ending: Ending) -> None:
        del self.jobs[job.handle]
        self.watched -= job.transcript is not None
        if self.steering.jobs:
            self.steering.forget(job.handle)
        if job.handle in self.held:
            if self._transfer_of(job):  # a write that has begun goes on to its end
                self.probe.count("abort_in_transfer")
            else:
                self._release(job.handle)
        self.callers.complete(job, ending)
        if self.streamer.crashed:
            self._kill_crashed()

    def _kill_crashed(self) -> None:
        while self.streamer.crashed:
            replica, outputs = self.streamer.crashed.pop(), self.streamer.crash_after
            self.kill(self.engines[replica], f"replica {replica} crashed after {outputs} outputs")

    def request_id(self, handle: int) -> str | None:
        return self.jobs[handle].request.id if handle in self.jobs else None

    # From a prefill replica to a decode replica.

    def handed_over(self, engine: Engine, handoff: Handoff) -> None:
        job = self.jobs[handoff.handle]
        request = replace(job.engine_request, output=handoff.output)
        self.held[job.handle] = HeldKv(job, engine, handoff)
        if target := self._route(request, *self._decoders):
            job.replica = target.replica
            target.add([request])
        else:
            self._unrouted(job)

    def source_of(self, handle: int) -> Source | None:
        held = self.held.get(handle)
        return Source(held.source.runner, held.handoff.tables) if held else None

    def fails(self, transfer: Transfer) -> bool:
        held = self.held.get(transfer.handle)
        job = held.job if held else self.jobs.get(transfer.handle)
        return job is not None and "fail_transfer" in job.faults

    def transferred(self, transfer: Transfer, ok: bool) -> None:
        if held := self.held.get(transfer.handle):
            self._release(transfer.handle)
            if ok:
                held.job.transferred_tokens = transfer.end - transfer.start
            elif not self.engines[held.job.replica].scheduler.recomputes_failed_handoffs:
                self._fail(held.job, "the KV transfer failed")

    def _transfer_of(self, job: Job) -> Transfer | None:
        under_way = self.engines[job.replica].transfers.open
        return next((t for t in under_way if t.handle == job.handle and t.tier == PREFILL), None)

    def _release(self, handle: int) -> None:
        self.held.pop(handle).source.release_handoff(handle)
