"""Continuous batching as in vLLM: running rows first, then admissions, preempting by recompute."""

from array import array
from collections.abc import Callable, Sequence
from functools import cache

import numpy as np

from testbed.core.errors import InvariantError
from testbed.core.plan import Ints, Runner, Sequences, WrongKvError
from testbed.core.policy import PreemptionPolicy
from testbed.core.pool import OutOfBlocks, SpanPool, blocks_for
from testbed.core.probe import Probe
from testbed.engine import rows
from testbed.engine.job import NO_TOKENS, Ending, Job
from testbed.engine.queue import WaitingQueue


class Scheduler:
    """Owns the queue, the slots and the order of the running rows."""

    def __init__(
        self,
        pool: SpanPool,
        sequences: Sequences,
        runner: Runner,
        queue: WaitingQueue,
        preemption: PreemptionPolicy,
        max_batched_tokens: int,
        probe: Probe,
    ) -> None:
        self.pool, self.sequences, self.runner, self.queue = pool, sequences, runner, queue
        self.preemption, self.max_batched_tokens, self.probe = preemption, max_batched_tokens, probe
        self.on_end: Callable[[Job, Ending], None]  # set by the engine
        self.capacity = pool.num_blocks * pool.block_size
        self.seats = seats = len(sequences.records)
        self.free_slots = list(range(seats - 1, -1, -1))
        self.jobs: dict[int, Job] = {}  # by open slot
        self.order = array("i")  # the running slots, by admission
        self.notes = np.zeros((seats, rows.NOTES), np.int64)
        self.stepwise: set[Job] = set()  # running jobs that rule out spans of several steps
        self.replaying: Job | None = None  # a beam group on its way back, which admissions await
        self.preemptions = 0
        # What `plan` made. `lines(size)` gives views of it, which are too slow to make each time.
        self.batch = batch = np.zeros((3, seats), np.int32)
        self.lines = cache(lambda size: tuple(batch[:, :size]))
        self.steady_steps = 1  # for how many steps it would make the same choices
        self.extended = True  # whether the pool has room for the first step already

    def refusal(self, job: Job) -> str | None:
        """Why a new job can never run here."""
        if job.request.prompt_len > self.capacity:
            return f"the prompt needs {self._blocks(job)} blocks of {self.pool.num_blocks}"
        if job.settings.beam_width > self.seats:
            return f"{job.settings.beam_width} beams, but a step takes {self.seats} sequences"
        return None

    def plan(self) -> int:
        """Choose the rows of the next step, and return how many there are."""
        preemptions, size, budget = self.preemptions, 0, self.max_batched_tokens
        self.steady_steps, self.extended = rows.ENDLESS, True
        if self.order:
            size, budget = self._continue_running()
        if self.queue.size and (self.preemptions == preemptions or not self.order):
            size = self._admit_waiting(size, budget)
        return size

    def _continue_running(self) -> tuple[int, int]:
        pool, batch = self.pool, self.batch
        size, budget = 0, self.max_batched_tokens
        while size < len(self.order):
            start, free = size, pool.num_blocks - pool.usage()[0]
            size, budget, steps = rows.fill_batch(
                self.order, start, budget, free, pool.block_size,
                self.sequences.records, self.notes, batch,
            )  # fmt: skip
            if steps and self.steady_steps > 1:  # the usual case: every row has its blocks
                self.steady_steps, self.extended = steps, self.queue.size > 0
                if self.extended:  # before admissions; otherwise the span's own call will do
                    pool.extend(*self.lines(size)[:2])
                break
            self.steady_steps = 1
            if size > start:
                pool.extend(batch[rows.SLOTS, start:size], batch[rows.COUNTS, start:size])
            if steps:
                break
            victim = self._victim()
            at = self.order.index(victim.slot)
            if at < size:
                self.probe.count("preempted_in_batch")
                budget += batch.item(rows.COUNTS, at) * victim.rows
                size -= victim.rows
                batch[:, at:size] = batch[:, at + victim.rows : size + victim.rows]
            self.preempt(victim)
        return size, budget

    def _victim(self) -> Job:
        running = [self.jobs[slot] for slot in self.order if self.jobs[slot].slot == slot]
        at = self.preemption.victim(running)
        if not isinstance(at, int | np.integer) or not 0 <= at < len(running):
            detail = f"victim() gave {at!r}, which is no index into {len(running)} requests"
            raise InvariantError("victim_is_running", detail)
        return running[at]

    def _admit_waiting(self, size: int, budget: int) -> int:
        queue, batch, named = self.queue, self.batch, not size
        while queue.size and self.replaying is None:
            job = queue.head()
            seats = job.settings.beam_width or 1 + len(job.siblings)
            if seats > len(self.free_slots):
                break
            if not budget:
                self.steady_steps = 1
                break
            if not named:  # what this step computes can be hit by what it admits
                self.pool.insert_span(self.lines(size)[rows.SLOTS], self.sequences.tokens)
                named = True
            try:
                if job.transfer:
                    self._reserve(job)
                    continue
                hit, length = self._admit(job, seats, budget)
            except OutOfBlocks as refusal:
                if refusal.short == 1:  # decoding only takes blocks, but may fill one that it hits
                    self.steady_steps = 1
                break
            count = min(length - hit, budget)
            batch[rows.SLOTS, size], batch[rows.COUNTS, size] = job.slot, count
            batch[rows.STARTS, size] = hit
            left = job.request.prompt_len + job.max_tokens - length if hit + count == length else 1
            self.steady_steps = min(self.steady_steps, left)
            size += 1
            budget -= count
        return size

    def _admit(self, job: Job, seats: int, budget: int) -> tuple[int, int]:
        """Start the head of the queue. Returns how many of its tokens hit, and how many it has."""
        tokens, spare, search = job.known_tokens(), 0, job.search
        if search and search.beams[0]:  # first what all beams share; `Beams` does the rest
            trunk = search.beams[0][: search.next_split(0)]
            tokens = np.concatenate([tokens, np.array(trunk, np.int32)])
            spare = self._blocks(job) - blocks_for(len(tokens), self.pool.block_size)
        hit = self.pool.admit(self.free_slots[-1], tokens, job.settings.salt, budget, spare)
        self._seat(job, seats, hit)
        self.start(job, tokens, hit)
        if search and search.beams[0]:
            self.probe.count("beam_resumed")
            self.replaying = job
        return hit, len(tokens)

    def _reserve(self, job: Job) -> None:
        """Take blocks for KV that comes from another replica. The job runs once that is here."""
        tokens, slot = job.known_tokens(), self.free_slots[-1]
        hit = self.pool.match(slot, tokens, job.settings.salt)
        self.pool.extend(np.array([slot], np.int32), np.array([len(tokens) - 1 - hit], np.int32))
        self._seat(job, 1, hit)
        job.transfer.begin(hit)

    def _seat(self, job: Job, seats: int, hit: int) -> None:
        self.queue.pop()
        job.slots, job.rows = self.free_slots[: -seats - 1 : -1], 1
        del self.free_slots[-seats:]
        if job.cached_tokens < 0:
            job.cached_tokens = hit
        elif hit and not job.transfer:
            self.probe.count("resume_with_hits")
        if self.probe.observers:
            self.probe.emit("admit", job, hit)

    def start(self, job: Job, tokens: Ints, computed: int) -> None:
        """Let a job that has a table run, after all the others."""
        self.open(job, job.slots[0], tokens, computed)
        job.slot = job.slots[0]
        self.order.append(job.slot)
        if job.search is None:
            job.tokens = None
        self.review(job)

    def open(self, job: Job, slot: int, tokens: Ints, computed: int) -> None:
        prompt_len = job.request.prompt_len
        limit = prompt_len + job.max_tokens
        self.sequences.open(
            slot,
            tokens,
            prompt_len=prompt_len,
            max_len=min(limit, self.capacity + 1),
            computed=computed,
            sampling=job.settings.sampling,
            seed=job.seed,
        )
        finish = rows.ENDLESS if job.search else limit
        self.notes[slot] = (finish, 1, job.handle, job.first_token_ns, 0)
        self.jobs[slot] = job

    def drop_sibling(self, leader: Job, job: Job) -> None:
        """A sample has ended before the fork, and needs its seat no more."""
        leader.siblings = [sibling for sibling in leader.siblings if sibling is not job]
        if leader.slots:
            self.free_slots.append(leader.slots[-1])
            leader.slots = leader.slots[:-1]

    def review(self, job: Job) -> None:
        """Note whether a running job needs its steps one at a time."""
        if job.settings.watched or job.search or job.siblings or job.mishaps:
            self.stepwise.add(job)
        else:
            self.stepwise.discard(job)

    def set_rows(self, job: Job, count: int) -> None:
        """A beam group now runs in the first `count` of its slots."""
        if count != job.rows:
            at = self.order.index(job.slot)
            self.order[at : at + job.rows] = array("i", job.slots[:count])
            self.jobs.update(dict.fromkeys(job.slots[:count], job))
            self.notes[job.slots[:count]] = self.notes[job.slot]
            job.rows = count
        self.notes[job.slot, rows.WIDTH] = count

    def progress(self, job: Job, now: int) -> tuple[Ints, int]:
        """The output and the time of the first token, leaving out a step in flight."""
        if job.search:
            return NO_TOKENS, job.first_token_ns
        _, _, _, first_ns, last_ns = self.notes[job.slot].tolist()
        end = self.sequences.length.item(job.slot) - (last_ns > now)
        return self.sequences.tokens[job.slot, job.request.prompt_len : end].copy(), first_ns

    def suspend(self, job: Job) -> None:
        """Take a job's tokens out of its slot, and free the slot."""
        if job.search is None:
            job.tokens = self.sequences.known(job.slot).copy()
            job.first_token_ns = int(self.notes[job.slot, rows.FIRST_NS])
        self.vacate(job)

    def preempt(self, job: Job) -> None:
        """Free a job's blocks and queue it first, unless the whole pool is too small for it."""
        in_prefill = self.sequences.computed[job.slot] < job.request.prompt_len
        self.suspend(job)
        if (blocks := self._blocks(job)) > self.pool.num_blocks:
            self.probe.count("outgrew_pool")
            reason = f"it outgrew the pool: it needs {blocks} blocks of {self.pool.num_blocks}"
            return self.on_end(job, ("error", reason))
        self.probe.count("preemption")
        if in_prefill:
            self.probe.count("preempted_in_prefill")
        self.preemptions += 1
        job.preemptions += 1
        self.probe.emit("preempt", job)
        self.queue.push(job, first=True)

    def vacate(self, job: Job) -> None:
        """Take a job out of the queue or the batch, and give back its blocks and slots."""
        if job.queued:
            return self.queue.discard(job)
        tables: Sequence[int] = job.slots[: job.rows]
        if job.slot >= 0:
            for slot in tables:
                try:
                    self.runner.verify(slot)
                except WrongKvError as error:
                    raise self.blame(error) from None
                self.order.remove(slot)
            for slot in job.slots if job.search else (job.slot,):
                self.jobs.pop(slot, None)
        if tables:
            self.pool.release(np.array(tables, np.int32))
        self.free_slots += job.slots
        job.slot, job.slots, job.rows = -1, (), 0
        self.stepwise.discard(job)
        if job is self.replaying:
            self.replaying = None

    def blame(self, error: WrongKvError) -> InvariantError:
        request = self.jobs[error.slot].id if error.slot in self.jobs else None
        return InvariantError("kv_matches_tokens", str(error), request, error.block)

    def _blocks(self, job: Job) -> int:
        """The blocks that a job without a slot needs for its next step."""
        if job.search:
            return job.search.blocks(job.request.prompt_len, self.pool.block_size)
        tokens = job.request.prompt_len if job.tokens is None else len(job.tokens)
        return blocks_for(tokens, self.pool.block_size)
