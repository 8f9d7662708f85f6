"""Sequences that share blocks: the samples of one request, and the beams of one search."""

import numpy as np

from testbed.core.plan import BeamGroup, Candidates, Ints
from testbed.core.pool import PRUNE, OutOfBlocks
from testbed.engine.beam_search import BeamSearch
from testbed.engine.job import Ending, Job
from testbed.engine.scheduler import Scheduler


class Forks:
    def __init__(self, scheduler: Scheduler) -> None:
        self.scheduler = scheduler
        self.pool, self.sequences = scheduler.pool, scheduler.sequences
        self.probe = scheduler.probe

    def reparent(self, slots: Ints, parents: Ints) -> int:
        """Rearrange the tables and copy the tails that would be shared; returns how many."""
        copies = self.pool.reparent(slots, parents)
        if len(copies):
            self.scheduler.runner.copy_blocks(copies[:, 0].copy(), copies[:, 1].copy())
        return len(copies)


class Samples(Forks):
    """One sample computes the prompt. All draw from its logits, and then the tables fork."""

    def join(self, leader: Job) -> list[tuple[int, int]]:
        """Open the siblings for the step that ends the prompt; returns the span's `forks`."""
        scheduler, prompt = self.scheduler, self.sequences.known(leader.slot)
        spare, leader.slots = list(leader.slots[1:]), leader.slots[:1]
        for job in leader.siblings:
            job.slot = spare.pop()
            job.slots, job.cached_tokens = [job.slot], leader.cached_tokens
            scheduler.open(job, job.slot, prompt, len(prompt))
        scheduler.free_slots += spare
        return [(job.slot, leader.slot) for job in leader.siblings]

    def fork(self, leader: Job, children: list[Job]) -> None:
        """Give the siblings that go on their tables. Those that do not fit recompute later."""
        scheduler, unlucky = self.scheduler, []
        while children:
            slots = np.array([job.slot for job in children], np.int32)
            try:
                self.reparent(slots, np.full_like(slots, leader.slot))
                self.probe.count("fork")
                break
            except OutOfBlocks:
                self.probe.count("fork_refused")
                unlucky.append(children.pop())
        at = scheduler.order.index(leader.slot) + 1
        for job in reversed(children):
            job.rows = 1
            scheduler.order.insert(at, job.slot)
            scheduler.review(job)
        for job in unlucky:
            scheduler.preempt(job)


class Beams(Forks):
    """A beam group is admitted, stepped and preempted as a whole.

    After a preemption it recomputes its tree from the trunk outwards, forking wherever beams part,
    so that it needs no more blocks than it had.
    """

    def group(self, job: Job, search: BeamSearch) -> BeamGroup | None:
        """For rows that reach their last token in this step: the group, if those are the beams."""
        if self._depth(job) < len(search.beams[0]):
            return None
        return BeamGroup(np.array(job.slots[: job.rows], np.int32), search.scores, search.keep)

    def advance(self, job: Job, search: BeamSearch, candidates: Candidates) -> Ending | None:
        """Take a step's candidates, and return the ending if that was the last step."""
        if job is self.scheduler.replaying:
            self.scheduler.replaying = None
        if not len(candidates.tokens):
            self.probe.count("row_failed")
            return "error", "the sampler failed a beam's row"
        parents = search.advance(candidates)
        if not parents:
            return "length", ""
        if len(set(parents)) < job.rows:
            self.probe.count("beam_pruned")
        if self.update(job, parents):
            slots = np.array(job.slots[: job.rows], np.int32)
            self.sequences.append(slots, np.array([beam[-1] for beam in search.beams], np.int32))
        return None

    def branch(self, job: Job, search: BeamSearch) -> None:
        """A group on its way back has computed up to where some of its beams part."""
        depth = self._depth(job)
        stems, branches = search.branches(depth), search.branches(search.next_split(depth + 1))
        if self.update(job, [stems.index(branch[:depth]) for branch in branches]):
            prompt = job.known_tokens()
            for slot, branch in zip(job.slots, branches, strict=False):
                tokens = np.concatenate([prompt, np.array(branch, np.int32)])
                self.scheduler.open(job, slot, tokens, len(prompt) + depth)
            self.scheduler.set_rows(job, job.rows)

    def update(self, job: Job, parents: list[int]) -> bool:
        """Make row i a copy of row `parents[i]` and prune the rest, or else preempt the group."""
        slots = np.array(job.slots[: max(job.rows, len(parents))], np.int32)
        pruned = [PRUNE] * (job.rows - len(parents))
        sources = np.array([job.slots[parent] for parent in parents] + pruned, np.int32)
        free = self.pool.num_blocks - self.pool.usage()[0]
        try:
            copies = self.reparent(slots, sources)
        except OutOfBlocks:
            self.probe.count("beam_update_refused")
            self.scheduler.preempt(job)
            return False
        if copies > free:
            self.probe.count("beam_update_in_full_pool")
        self.sequences.reparent(slots[: len(parents)], sources[: len(parents)])
        self.scheduler.set_rows(job, len(parents))
        return True

    def _depth(self, job: Job) -> int:
        return self.sequences.length.item(job.slot) - job.request.prompt_len
