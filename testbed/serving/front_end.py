"""Owns the callers' ids and the life of each call, apart from the generation behind it."""

import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from testbed.core import events
from testbed.core.errors import FATAL
from testbed.core.request import EngineRequest, Request, derive_seed
from testbed.serving.cluster import Callers, Cluster
from testbed.serving.job import Call, Ending, Job
from testbed.serving.results import Results
from testbed.serving.settings import SettingsCache
from testbed.serving.transcript import Transcript

_KEPT_ERRORS = 100


@dataclass(frozen=True, slots=True)
class Delays:
    tokenize_ns: int = 0
    tokenize_ns_per_token: int = 0
    submit_ns: int = 0
    abort_ns: int = 0
    disconnect_ns: int = 0


class FrontEnd:
    def __init__(
        self,
        new_cluster: Callable[[Callers], Cluster],
        results: Results,
        settings: SettingsCache,
        delays: Delays,
    ) -> None:
        self.results, self.settings, self.delays = results, settings, delays
        self.clock, self.probe = results.clock, results.probe
        self.cluster = new_cluster(self)
        self.live: dict[str, Call] = {}  # by the caller's id and by each open sample's
        self.accepting = True
        self.asked = 0  # sequences
        self.teardown_steps = (self.close_connection, results.report, self.forget)
        self.teardown_errors: list[str] = []  # the first few
        self._max_length = settings.max_model_len or sys.maxsize
        self._handles = 0

    # The way in.

    def submit(self, requests: Sequence[Request]) -> None:
        """Take a batch whole, or reject it whole."""
        calls = []
        for request in requests:
            settings = self.settings.of(request.options)
            calls.append(call := Call(request, settings))
            self._new_jobs(call, settings.jobs)
            self.asked += settings.n
        refusal = self.register(calls) if self.accepting else "the server is shutting down"
        if refusal and len(calls) > 1:
            self.probe.count("batch_rejected")
        for call in calls:
            reason = refusal or call.settings.refusal
            if reason is None and call.request.prompt_len >= self._max_length:
                limit = f"max_model_len is {self._max_length}"
                reason = f"the prompt has {call.request.prompt_len} tokens, and {limit}"
            if reason is not None:
                for job in list(call.jobs.values()):
                    self.complete(job, ("rejected", reason))
                continue
            if call.request.abort_ns is not None:
                self.clock.at(call.request.abort_ns, self.give_up, call)
            self._start_attempt(call)

    def register(self, calls: list[Call]) -> str | None:
        """Claim every id of a batch, or claim none and say why."""
        claims: dict[str, Call] = {}
        for call in calls:
            for name in call.names():
                if name in self.live or name in claims:
                    self.probe.count("duplicate_id")
                    where = "is in use" if name in self.live else "is in the batch twice"
                    return f"the id {name} {where}"
                claims[name] = call
        self.live.update(claims)
        return None

    def seed_of(self, request: Request, sample: int) -> int:
        return derive_seed(request.seed, sample)

    def _new_jobs(self, call: Call, samples: Iterable[int]) -> None:
        request, settings = call.request, call.settings
        call.group, call.due_ns, call.jobs = self._handles, -1, {}
        max_tokens, room = request.max_tokens, self._max_length - request.prompt_len
        for sample in samples:
            handle, self._handles = self._handles, self._handles + 1
            seed = self.seed_of(request, sample) if sample else request.seed
            asked = EngineRequest(
                handle, request, settings.sampling, seed, max_tokens if max_tokens < room else room,
                settings.priority, settings.salt, settings.tenant, sample, settings.beams,
                settings.needs_host,
            )  # fmt: skip
            call.jobs[sample] = job = Job(asked, call, request, settings, handle, sample)
            if settings.watched:
                job.transcript = Transcript(self.results.outputs.new_stops(job))

    def _start_attempt(self, call: Call) -> None:
        delays, attempt = self.delays, (call, call.group)
        if self.probe.observers:
            asked = [job.engine_request for job in call.jobs.values()]
            self.probe.emit(events.AttemptStarted(asked, call.attempt))
        if call.settings.timeout_ns is not None:
            self.clock.at(self.clock.now + call.settings.timeout_ns, self.expire, attempt)
        if wait := delays.tokenize_ns + delays.tokenize_ns_per_token * call.request.prompt_len:
            self.clock.at(self.clock.now + wait, self._send, attempt)
        else:
            self._send(attempt)

    def _send(self, attempt: tuple[Call, int]) -> None:
        call, group = attempt
        if call.group == group and call.jobs:
            jobs, wait = [*call.jobs.values()], self.delays.submit_ns
            call.due_ns = self.clock.now + wait
            if wait:
                self.clock.at(call.due_ns, self.cluster.submit, jobs)
            else:
                self.cluster.submit(jobs)

    # Ways to end early.

    def find(self, name: str) -> tuple[Call, int | None] | None:
        """The live call that an id stands for, and the sample if it is a child's id."""
        if (call := self.live.get(name)) is None:
            return None
        return call, None if name == call.request.id else int(name.rpartition("_")[2])

    def members(self, call: Call, sample: int | None) -> list[Job]:
        return list(call.jobs.values()) if sample is None else [call.jobs[sample]]

    def abort(self, name: str) -> None:
        if (found := self.find(name)) is None:
            return self.probe.count("abort_late")
        call, sample = found
        if sample is not None:
            self.probe.count("abort_child")
        self.cancel(call, ("aborted", "the client aborted it"), sample)

    def disconnect(self, name: str) -> None:
        if (call := self.live.get(name)) is None:
            self.probe.count("abort_late")
        elif self.delays.disconnect_ns:
            self.clock.at(self.clock.now + self.delays.disconnect_ns, self.hang_up, call)
        else:
            self.hang_up(call)

    def hang_up(self, call: Call) -> None:
        if self.still_open(call):
            self.cancel(call, ("aborted", "the client disconnected"))

    def give_up(self, call: Call) -> None:
        if self.still_open(call):
            self.cancel(call, ("aborted", "the client aborted it"))

    def expire(self, attempt: tuple[Call, int]) -> None:
        call, group = attempt
        if call.group == group and self.still_open(call):
            self.probe.count("timeout")
            self._retry_or_end(call, ("timeout", f"after {call.settings.options.timeout_ms:g} ms"))

    def fail(self, job: Job, reason: str) -> None:
        """A replica or a transfer has let a job down."""
        if not job.closed:
            self._retry_or_end(job.call, ("error", reason))

    def shutdown(self, how: str) -> None:
        self.accepting = False
        if self.live:
            self.probe.count("shutdown_with_open_calls")
        if how == "cancel":
            for call in dict.fromkeys(self.live.values()):
                self.cancel(call, ("aborted", "the server shut down"))

    def still_open(self, call: Call) -> bool:
        if not call.jobs and call.request.id in self.live:
            self.probe.count("abort_after_id_reuse")
        return bool(call.jobs)

    def cancel(self, call: Call, ending: Ending, sample: int | None = None) -> None:
        """End a call or one of its samples now, and tell the scheduler."""
        if not 0 <= call.due_ns <= self.clock.now:
            self.probe.count("abort_before_scheduler")
        jobs = self.members(call, sample)
        self.cluster.catch_up(jobs)
        for job in jobs:
            self.complete(job, ending)
        self.recall(call, jobs)

    def recall(self, call: Call, jobs: list[Job]) -> None:
        """Send the present attempt's abort, which never overtakes the attempt."""
        if call.due_ns < 0:
            return
        if self.delays.abort_ns or self.delays.submit_ns:
            due_ns = max(self.clock.now + self.delays.abort_ns, call.due_ns)
            self.clock.at(due_ns, self.cluster.abort, jobs)
        else:
            self.cluster.abort(jobs)

    def _retry_or_end(self, call: Call, ending: Ending) -> None:
        if call.attempt == call.settings.options.retries:
            return self.cancel(call, ending)
        self.probe.count("retry")
        samples = list(call.jobs)
        self.cluster.catch_up(call.jobs.values())
        self.abandon(call)
        call.attempt += 1
        self._new_jobs(call, samples)
        self._start_attempt(call)

    def abandon(self, call: Call) -> None:
        """Stop listening to the present attempt, and stop its work."""
        for job in call.jobs.values():
            job.closed = True
            self.results.buffer.close(job.handle, None)
        self.recall(call, list(call.jobs.values()))

    # The one way out.

    def complete(self, job: Job, ending: Ending) -> None:
        """Tell the client how a job ended, unless it already knows or has stopped listening."""
        if not job.closed:
            job.closed = True
            self.teardown(job, ending)

    def teardown(self, job: Job, ending: Ending) -> None:
        for step in self.teardown_steps:
            try:
                step(job, ending)
            except FATAL:
                raise
            except Exception as error:
                self.note_error(job, error)

    def note_error(self, job: Job, error: Exception) -> None:
        self.probe.count("teardown_error")
        if len(self.teardown_errors) < _KEPT_ERRORS:
            self.teardown_errors.append(f"{job.request.id}: {error!r}")

    def close_connection(self, job: Job, ending: Ending) -> None:
        if "raise_in_teardown" in job.faults:
            raise RuntimeError("injected by the scenario")

    def forget(self, job: Job, ending: Ending) -> None:
        """Free the sample's id, and the caller's with the last sample."""
        call, live, name = job.call, self.live, job.request.id
        call.jobs.pop(job.sample, None)
        if call.settings.n > 1 and live.get(child := f"{name}_{job.sample}") is call:
            del live[child]
        if not call.jobs and live.get(name) is call:
            del live[name]
