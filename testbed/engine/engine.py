"""One replica. Every turn is plan, extend, run and commit, over a span of one or more steps."""

import zlib
from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np

from testbed.core.plan import FAILED, Ints, Output, Span, WrongKvError
from testbed.engine import rows
from testbed.engine.forks import Beams, Samples
from testbed.engine.job import Ending, Job
from testbed.engine.scheduler import Scheduler
from testbed.engine.step_log import LONGEST_SPAN, StepLog
from testbed.sim.clock import STEP_END, STEP_START, Clock
from testbed.sim.cost import Cost

ABORTED: Ending = ("aborted", "")
LENGTH: Ending = ("length", "")
ROW_FAILED: Ending = ("error", "the sampler failed its row: NaN, +inf or no token left")


class Listener(Protocol):
    """The layer above an engine."""

    def dispatch(
        self, engine: "Engine", columns: dict[int, Job], output: Output
    ) -> dict[int, Ending]:
        """Look at the new tokens of watched jobs, and name the columns that end."""

    def ended(self, job: Job, ending: Ending) -> None:
        """Called once for each job, while `job.progress()` still answers."""

    def prefilled(self, job: Job) -> None:
        """On a prefill replica, a job has a token and can move on."""


class Engine:
    """A span is carried out as it starts, and takes effect when its last step ends.

    It holds only steps that start before the next event. So an event meets at most one step in
    flight, and finds everything as it would be after stepping one by one.
    """

    def __init__(
        self,
        scheduler: Scheduler,
        samples: Samples,
        beams: Beams,
        cost: Cost,
        clock: Clock,
        log: StepLog,
        max_span: int | None = None,
        prefill_only: bool = False,
        can_crash: bool = False,
    ) -> None:
        self.scheduler, self.samples, self.beams = scheduler, samples, beams
        self.cost, self.clock, self.log, self.prefill_only = cost, clock, log, prefill_only
        self.pool, self.runner, self.probe = scheduler.pool, scheduler.runner, scheduler.probe
        self.sequences = scheduler.sequences
        self.replica = log.replica
        self.listener: Listener  # set by the cluster
        scheduler.on_end = self.end
        self.max_span = min(max_span or LONGEST_SPAN, LONGEST_SPAN)
        if prefill_only or not self.runner.multi_step:
            self.max_span = 1
        # Steps affect other replicas by handing over, by crashing, or by starting a transfer.
        self._always_heard, self._receives = prefill_only or can_crash, False
        self.load = 0
        self.alive = True
        self.last_step_ns = 0  # when the latest step ends
        self._awake = False
        self._logged_preemptions = 0
        self._flight: tuple[Span, Ints, Output, int] | None = None
        self._searches: list[Job] = []  # beam groups whose rows reach their last token in flight
        self._aborts: list[Job] = []  # wait for the step in flight
        seats = scheduler.seats
        self._no_tokens, self._done = np.zeros((2, seats), np.int32)
        self._ends = np.zeros(LONGEST_SPAN, np.int64)
        self._usage = np.zeros((LONGEST_SPAN, 3), np.int64)

    def add(self, jobs: Sequence[Job]) -> None:
        """Queue the samples of one request. As many as a step takes share one prefill."""
        scheduler = self.scheduler
        self.load += len(jobs)
        for job in jobs:
            job.engine = self
        if reason := scheduler.refusal(jobs[0]):
            self.probe.count("never_fits")
            for job in jobs:
                self.end(job, ("rejected", reason))
            return
        for first in range(0, len(jobs), scheduler.seats):
            leader = jobs[first]
            if len(jobs) > 1:
                leader.siblings = jobs[first + 1 : first + scheduler.seats]
                for job in leader.siblings:
                    job.leader = leader
            scheduler.queue.push(leader)
        self.wake()

    def receive(self, job: Job) -> None:
        """Queue a job whose KV waits on another replica."""
        self._receives = True
        self.add([job])
        self.clock.fence(max(self.last_step_ns, self.clock.now))

    def abort(self, job: Job) -> None:
        """End a job now, or as soon as the step in flight has ended."""
        job.cancelled = True
        if self._flight:
            if job.slot >= 0:
                self.probe.count("abort_in_flight")
            self._aborts.append(job)
        else:
            self._drop(job)
            self.wake()

    def wake(self) -> None:
        if not self._awake and self.alive:
            self._awake = True
            self._wake_at(self.clock.now, STEP_START, self._start_span)

    def cached_tokens(self, request: Job) -> int:
        return self.pool.lookup(request.known_tokens(), request.settings.salt)

    def end(self, job: Job, ending: Ending) -> None:
        job.ended = True
        self.load -= 1
        self.listener.ended(job, ending)
        self.scheduler.vacate(job)
        job.tokens = None

    def _wake_at(self, time: int, phase: int, action: Callable[[int], None]) -> None:
        heard = self._always_heard or (self._receives and self.scheduler.queue.size > 0)
        self.clock.wake(time, phase, self.replica, action, heard)

    def _drop(self, job: Job) -> None:
        if job.ended:
            return
        if job.siblings:  # it still has to compute the prompt for them
            return
        if job.queued or job.slot >= 0:
            self.probe.count("abort_waiting" if job.queued else "abort_running")
        self.end(job, ABORTED)
        if leader := job.leader:
            self.scheduler.drop_sibling(leader, job)
            if leader.cancelled:
                self._drop(leader)

    def _start_span(self, now: int) -> None:
        scheduler, pool = self.scheduler, self.pool
        size = scheduler.plan() if self.alive else 0
        if not size:
            self._awake = False
            return
        slots, counts, starts = scheduler.lines(size)
        steps = 1 if scheduler.stepwise else min(scheduler.steady_steps, self.max_span)
        until = self.clock.horizon()
        steps = self.cost.time_span(starts, counts, size, steps, now, until, self._ends)
        owed = self._no_tokens[:size] if scheduler.extended else counts
        steps = pool.extend_span(slots, owed, steps, self._usage)

        span = Span(slots, counts, steps)
        columns = self._add_details(span) if scheduler.stepwise else slots
        try:
            output = self.runner.run(span)
        except WrongKvError as error:
            raise scheduler.blame(error) from None
        pool.insert_span(slots, self.sequences.tokens, steps)

        self._flight = span, columns, output, self._log(now, span, columns, output)
        for observer in self.probe.observers:
            observer.on_span(self, span, output)
        self.last_step_ns = self._ends.item(steps - 1)
        self._wake_at(self.last_step_ns, STEP_END, self._commit)

    def _log(self, now: int, span: Span, columns: Ints, output: Output) -> int:
        """Record the span's steps. Returns how many columns it finishes, listed in `_done`."""
        scheduler, log, beams, beam_hash = self.scheduler, self.log, 0, 0
        if span.beams and output.details:
            beams = sum(len(group.slots) for group in span.beams)
            parts = (part.tobytes() for group in output.details.candidates for part in group)
            beam_hash = zlib.crc32(b"".join(parts))
        running, waiting = len(scheduler.order) + len(span.forks), scheduler.queue.size
        preemptions = scheduler.preemptions - self._logged_preemptions
        self._logged_preemptions = scheduler.preemptions
        facts = (now, running, waiting, self.pool.shared_blocks(), preemptions, beams, beam_hash)
        done: int = rows.log_span(
            log.rows, log.filled, facts, columns, span.counts, output.tokens,
            self._ends, self._usage, self.sequences.records, scheduler.notes, self._done,
        )  # fmt: skip
        log.advance(span.steps)
        return done

    def _add_details(self, span: Span) -> Ints:
        """Fill in what the rows that sample in this step need. Returns the output's columns."""
        sequences, jobs, slots = self.sequences, self.scheduler.jobs, span.slots
        forks: list[tuple[int, int]] = []
        groups, poisoned, forced = [], [], {}
        ready = slots[sequences.computed[slots] + span.counts == sequences.length[slots]].tolist()
        for slot in ready:  # grows by the siblings
            job = jobs[slot]
            if job.search:
                if slot != job.slot:
                    continue
                self._searches.append(job)
                if (group := self.beams.group(job, job.search)) is None:
                    continue
                groups.append(group)
            elif job.siblings:
                forks += self.samples.join(job)
                ready += [sibling.slot for sibling in job.siblings]
            if "nan_logits" in job.mishaps:
                poisoned.append(slot)
            if job.forced is not None:
                forced[slot] = job.forced
        span.forks, span.beams, span.poisoned, span.forced = forks, groups, poisoned, forced or None
        return np.array([*slots, *(child for child, _ in forks)], np.int32) if forks else slots

    def _commit(self, now: int) -> None:
        assert self._flight is not None
        span, columns, output, done = self._flight
        scheduler = self.scheduler
        if done or scheduler.stepwise:
            self._take_effect(span, columns, output, self._done[:done].tolist())
        self._flight = None
        if self._aborts:
            for job in self._aborts:
                self._drop(job)
            self._aborts.clear()
        if self.prefill_only:
            for job in [scheduler.jobs[slot] for slot in scheduler.order]:
                if self._can_move_on(job):
                    self.listener.prefilled(job)
        if self.probe.observers:
            self.probe.emit("commit", self)
        if not (scheduler.order or scheduler.queue.size):
            self._awake = False
        elif self.clock.horizon() > now:  # nothing can come between this step and the next
            self._start_span(now)
        else:
            self._wake_at(now, STEP_START, self._start_span)

    def _take_effect(self, span: Span, columns: Ints, output: Output, done: list[int]) -> None:
        """End and fork what the tokens say, always in row order, since that orders the pool."""
        jobs, endings = self.scheduler.jobs, {}
        for column in done:
            endings[column] = LENGTH
            if output.tokens.item(-1, column) == FAILED:
                self.probe.count("row_failed")
                endings[column] = ROW_FAILED
        if self.scheduler.stepwise and (watched := self._watched(columns, output)):
            endings |= self.listener.dispatch(self, watched, output)
        ending_jobs = {}
        for column in sorted(endings):
            ending_jobs[jobs[columns.item(column)]] = endings[column]
        if span.forks:
            self._fork(span, ending_jobs)
        for job, ending in ending_jobs.items():
            self.end(job, ending)
        if self._searches:
            self._advance_searches(span, output)

    def _can_move_on(self, job: Job) -> bool:
        """Whether it has a token, the KV of all before it, and room in a pool of this size."""
        computed, length = self.sequences.computed[job.slot], self.sequences.length[job.slot]
        return bool(job.prompt_len <= computed == length - 1 < self.scheduler.capacity)

    def _watched(self, columns: Ints, output: Output) -> dict[int, Job]:
        """The watched jobs that have something new, by column."""
        jobs, embedded = self.scheduler.jobs, output.details.embeddings if output.details else ()
        drawn = zip(columns.tolist(), output.tokens[0].tolist(), strict=True)
        return {
            column: jobs[slot]
            for column, (slot, token) in enumerate(drawn)
            if jobs[slot].transcript and (token >= 0 or slot in embedded)
        }

    def _fork(self, span: Span, ending_jobs: dict[Job, Ending]) -> None:
        for leader in dict.fromkeys(self.scheduler.jobs[parent] for _, parent in span.forks):
            siblings, leader.siblings = leader.siblings, ()
            for job in siblings:
                job.leader = None
            self.samples.fork(leader, [job for job in siblings if job not in ending_jobs])
            self.scheduler.review(leader)
            if leader.cancelled:
                self.probe.count("fork_from_aborted")
                self._aborts.append(leader)

    def _advance_searches(self, span: Span, output: Output) -> None:
        found = output.details.candidates if output.details else []
        candidates = {int(g.slots[0]): c for g, c in zip(span.beams, found, strict=True)}
        searches, self._searches = self._searches, []
        for job in searches:
            assert job.search is not None
            if job.slot not in candidates:
                self.beams.branch(job, job.search)
                continue
            if job.first_token_ns < 0:
                job.first_token_ns = self.clock.now
            if ending := self.beams.advance(job, job.search, candidates[job.slot]):
                self.end(job, ending)
