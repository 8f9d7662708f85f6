"""A ledger of what the clients did, against which every call's fate is checked."""

from dataclasses import dataclass, field
from typing import Any

from testbed.checks.journal import name_of
from testbed.core.errors import InvariantError
from testbed.core.plan import Model, Output, Span
from testbed.core.probe import Observer
from testbed.core.records import SequenceRecord
from testbed.core.request import Request
from testbed.engine.job import Job
from testbed.scenario.fields import to_ns
from testbed.scenario.schema import Scenario
from testbed.sim.clock import NEVER, Clock


@dataclass(eq=False)
class _Entry:
    request: Request
    refusal: str | None
    aborts: dict[int, list[int]]  # for each open sample, the times at which it is to be aborted
    deadline_ns: int = NEVER  # of the present attempt
    arrives_ns: int = 0  # when that reaches a scheduler
    jobs: list[Job] = field(default_factory=list)
    attempts: int = 0


class LifecycleChecks(Observer):
    def __init__(self, scenario: Scenario, model: Model, clock: Clock) -> None:
        self.clock, self.delays = clock, scenario.delays
        limits, pool = scenario.scheduler, scenario.pool
        self.seats = min(limits.max_num_seqs, limits.max_num_batched_tokens)
        self.longest = min(pool.num_blocks * pool.block_size, (model.max_length or NEVER) - 1)
        self._entries: dict[int, _Entry] = {}  # by the identity of the request
        self._names: dict[str, tuple[_Entry, int | None]] = {}
        self._stop_by: dict[Job, tuple[int, str]] = {}  # a time, and the invariant that sets it
        self._hits: dict[Job, int] = {}  # at first admission
        self._shut = False

    def on_event(self, kind: str, subject: Any, detail: Any) -> None:
        if kind == "submit":
            self._submitted(subject)
        elif kind == "client":
            self._client_did(subject.action, subject.target)
        elif kind == "attempt":
            self._attempt(subject)
        elif kind == "admit":
            self._hits.setdefault(subject, detail)
            self._admitted(subject)
        elif kind == "result":
            self._completed(subject, detail)
        elif kind == "end":
            self._stop_by.pop(subject, None)
            if subject.closed:
                self._hits.pop(subject, None)

    def on_span(self, engine: Any, span: Span, output: Output) -> None:
        jobs = engine.scheduler.jobs
        for child, parent in span.forks:
            self._hits[jobs[child]] = self._hits.get(jobs[parent], 0)
        for slot in (*span.slots.tolist(), *(child for child, _ in span.forks)):
            job = jobs[slot]
            due_ns, invariant = self._stop_by.get(job, (NEVER, ""))
            if self.clock.now >= due_ns and not any(self._wanted(s) for s in job.siblings):
                detail = f"{name_of(job)} still runs; it was to stop by {due_ns / 1e6:g} ms"
                raise InvariantError(invariant, detail, job.id)

    def _wanted(self, job: Job) -> bool:
        return self.clock.now < self._stop_by.get(job, (NEVER, ""))[0]

    def _submitted(self, requests: list[Request]) -> None:
        claims: list[tuple[str, _Entry, int | None]] = []
        for request in requests:
            options, first = request.options, [] if request.abort_ns is None else [request.abort_ns]
            entry = _Entry(request, None, {sample: [*first] for sample in range(options.n)})
            self._entries[id(request)] = entry
            claims.append((request.id, entry, None))
            if options.n > 1 and not options.beam_width:
                claims += [(f"{request.id}_{i}", entry, i) for i in range(options.n)]
        names = {name for name, _, _ in claims}
        if self._shut or len(names) < len(claims) or not names.isdisjoint(self._names):
            for _, entry, _ in claims:
                entry.refusal = "after a shutdown" if self._shut else "with an id that is in use"
        else:
            self._names.update({name: (entry, sample) for name, entry, sample in claims})

    def _client_did(self, action: str, target: Any) -> None:
        when, found = self.clock.now, []
        if action == "shutdown":
            self._shut = True
            found = [(entry, None) for entry in self._entries.values() if target == "cancel"]
        elif action == "abort" and target in self._names:
            found = [self._names[target]]  # type: ignore[list-item]
        elif action == "disconnect" and target in self._names:
            when, found = when + to_ns(self.delays.disconnect_ms), [(self._names[target][0], None)]
        for entry, only in found:
            for sample, times in entry.aborts.items():
                if only in (None, sample):
                    times.append(when)

    def _attempt(self, jobs: list[Job]) -> None:
        entry, request = self._entries[id(jobs[0].request)], jobs[0].request
        if entry.attempts > request.options.retries:
            raise InvariantError("retries_are_bounded", f"attempt {entry.attempts + 1}", request.id)
        if len({job.seed for job in jobs}) < len(jobs):
            detail = f"its {len(jobs)} samples have the seeds {[job.seed for job in jobs]}"
            raise InvariantError("streams_are_independent", detail, request.id)
        for job in entry.jobs:
            self._must_stop(job, "one_live_attempt")
        entry.jobs, entry.attempts = jobs, entry.attempts + 1
        delays = self.delays
        entry.arrives_ns = self.clock.now + to_ns(delays.tokenize_ms) + to_ns(delays.submit_ms)
        if request.options.timeout_ms is not None:
            entry.deadline_ns = self.clock.now + to_ns(request.options.timeout_ms)

    def _admitted(self, job: Job) -> None:
        entry = self._entries.get(id(job.request))
        if entry and job in entry.jobs and self.clock.now < entry.arrives_ns:
            detail = f"it runs, but cannot reach a scheduler before {entry.arrives_ns / 1e6:g} ms"
            raise InvariantError("delays_hold", detail, job.id)

    def _must_stop(self, job: Job, invariant: str) -> None:
        if not job.ended:
            self._stop_by.setdefault(job, (self.clock.now + to_ns(self.delays.abort_ms), invariant))

    def _completed(self, job: Job, record: SequenceRecord) -> None:
        request, entry = job.request, self._entries.get(id(job.request))
        if entry is None or record.sample not in entry.aborts:
            raise InvariantError("completed_once", f"{name_of(job)} was completed again", job.id)
        if problem := self._problem(entry, entry.aborts.pop(record.sample), job, record):
            invariant, detail = problem
            raise InvariantError(invariant, f"{name_of(job)} {detail}", request.id)
        self._must_stop(job, "cancelled_work_stops")
        if self._names.get(child := f"{request.id}_{record.sample}") == (entry, record.sample):
            del self._names[child]
        if not entry.aborts:
            del self._entries[id(request)]
            if self._names.get(request.id) == (entry, None):
                del self._names[request.id]
        if job.ended and not (job.search and entry.aborts):
            self._hits.pop(job, None)

    def _problem(
        self, entry: _Entry, aborts: list[int], job: Job, record: SequenceRecord
    ) -> tuple[str, str] | None:
        now, outcome, request = self.clock.now, record.outcome, entry.request
        fate = f"ended as {outcome}" + (f" ({record.reason})" if record.reason else "")
        if entry.refusal:
            wrong = "batch_is_all_or_nothing", f"came in a batch {entry.refusal}, yet {fate}"
            return None if outcome == "rejected" else wrong
        if outcome == "rejected":
            beams = request.options.beam_width or 0
            if not (
                request.prompt_len > self.longest or beams > self.seats or job.settings.refusal
            ):
                return "rejection_has_a_cause", f"could be served and its id was free, yet {fate}"
        elif (outcome == "aborted" and now not in aborts) or (
            outcome == "timeout" and now != entry.deadline_ns
        ):
            return "events_touch_only_their_request", f"{fate}, which its client did not ask for"
        if now > (due_ns := min(aborts, default=NEVER)):
            return "whole_group_ends", f"was aborted at {due_ns / 1e6:g} ms, but went on and {fate}"
        if now > entry.deadline_ns:
            return "timeout_on_time", f"was due to time out at {entry.deadline_ns / 1e6:g} ms"
        if (
            outcome in ("timeout", "error")
            and not job.ended
            and entry.attempts <= request.options.retries
        ):
            return "retries_are_bounded", f"{fate}, with a retry left"
        if outcome != "length" and not record.reason:
            return "ends_with_a_reason", f"{fate} without a reason"
        if record.cached_tokens != (hits := self._hits.get(job, 0)):
            return "hit_counted_once", f"hit {hits} tokens, but counts {record.cached_tokens}"
        return None
