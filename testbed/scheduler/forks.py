"""Sequences that share blocks: the samples of one request, and the beams of one search."""

from collections.abc import Collection

import numpy as np

from testbed.core.outputs import Finished
from testbed.core.plan import BeamGroup, Candidates, Ints
from testbed.core.pool import PRUNE, OutOfBlocks
from testbed.core.step import BeamUpdate, ModelOutput, StepPlan
from testbed.scheduler.beam_search import BeamSearch
from testbed.scheduler.lifecycle import Lifecycle
from testbed.scheduler.request import RequestState


class Forks:
    def __init__(self, lifecycle: Lifecycle) -> None:
        self.lifecycle, self.batch = lifecycle, lifecycle.batch
        self.pool, self.probe = lifecycle.pool, lifecycle.probe

    def reparent(self, slots: Ints, parents: Ints) -> int:
        """Rearrange the tables. Returns how many tails have to be copied."""
        copies = self.pool.reparent(slots, parents)
        if len(copies):
            outputs = self.lifecycle.outputs
            outputs.copies = [*outputs.copies, copies]
        return len(copies)


class Samples(Forks):
    """One sample computes the prompt. All draw from its logits, and then the tables fork."""

    def join(self, leader: RequestState) -> list[tuple[int, int]]:
        """Open the siblings for the step that ends the prompt; returns the plan's `forks`."""
        batch, prompt = self.batch, self.batch.known(leader).copy()
        batch.give_back_slots(leader, keep=1)
        for state in leader.siblings:
            batch.take_slots(state, 1)
            state.rows, state.cached = 0, leader.cached
            batch.open(state, state.slots[0], prompt, len(prompt))
        return [(state.slots[0], leader.slots[0]) for state in leader.siblings]

    def fork(self, leader: RequestState, finished: Collection[RequestState]) -> None:
        """Give the siblings that go on their tables. Those that do not fit recompute later."""
        siblings, leader.siblings, refused = leader.siblings, (), []
        for state in siblings:
            state.leader = None
        children = [state for state in siblings if state not in finished]
        while children:
            slots = np.array([state.slots[0] for state in children], np.int32)
            try:
                self.reparent(slots, np.full_like(slots, leader.slots[0]))
                self.probe.count("fork")
                break
            except OutOfBlocks:
                self.probe.count("fork_refused")
                refused.append(children.pop())
        self.batch.forked(leader, children)
        for state in refused:
            self.lifecycle.preempt(state)
        aborted = self.lifecycle.aborted
        if leader in aborted:
            self.probe.count("fork_from_aborted")
            if not aborted[leader]:  # now it is due, after those that came in flight
                del aborted[leader]
                aborted[leader] = True


class Beams(Forks):
    """A beam group is admitted, stepped and preempted as a whole.

    After a preemption it recomputes its tree from the trunk outwards, forking wherever beams part,
    so that it needs no more blocks than it had.
    """

    def group(self, state: RequestState, search: BeamSearch) -> BeamGroup | None:
        """For rows that reach their last token in this step: the group, if those are the beams."""
        if self._depth(state) < len(search.beams[0]):
            return None
        return BeamGroup(np.array(state.slots[: state.rows], np.int32), search.scores, search.keep)

    def take(self, state: RequestState, search: BeamSearch, candidates: Candidates | None) -> None:
        """Take the result of a step, in which a group that is being recomputed finds nothing."""
        try:
            if candidates is None:
                self.branch(state, search)
            else:
                self.advance(state, search, candidates)
        except OutOfBlocks:
            self.probe.count("beam_update_refused")
            self.lifecycle.preempt(state)

    def advance(self, state: RequestState, search: BeamSearch, candidates: Candidates) -> None:
        lifecycle = self.lifecycle
        lifecycle.outputs.searched = [*lifecycle.outputs.searched, state.handle]
        if state is lifecycle.recomputing:
            lifecycle.recomputing = None
        if not len(candidates.tokens):
            self.probe.count("row_failed")
            reason = "the sampler failed a beam's row"
            return lifecycle.finish(state, Finished(state.handle, "error", reason))
        if not (parents := search.advance(candidates)):
            return lifecycle.finish(state, Finished(state.handle, "length", "", search.finished))
        if len(set(parents)) < state.rows:
            self.probe.count("beam_pruned")
        slots, sources = self.update(state, parents)
        tokens = np.array([beam[-1] for beam in search.beams], np.int32)
        self.batch.update_beams(BeamUpdate(slots, sources, tokens))

    def branch(self, state: RequestState, search: BeamSearch) -> None:
        """A preempted group has been recomputed up to where some of its beams part."""
        depth, prompt = self._depth(state), state.known_tokens()
        stems, branches = search.branches(depth), search.branches(search.next_split(depth + 1))
        self.update(state, [stems.index(branch[:depth]) for branch in branches])
        for slot, branch in zip(state.slots, branches, strict=False):
            tokens = np.concatenate([prompt, np.array(branch, np.int32)])
            self.batch.open(state, slot, tokens, len(prompt) + depth)
        self.batch.set_beams(state, state.rows)

    def update(self, state: RequestState, parents: list[int]) -> tuple[Ints, Ints]:
        """Give row i the table of row `parents[i]` and prune the rest, or raise `OutOfBlocks`.

        Returns the slots that live on, and their parents.
        """
        slots = np.array(state.slots[: max(state.rows, len(parents))], np.int32)
        pruned = [PRUNE] * (state.rows - len(parents))
        sources = np.array([state.slots[parent] for parent in parents] + pruned, np.int32)
        free = self.pool.num_blocks - self.pool.usage()[0]
        if self.reparent(slots, sources) > free:
            self.probe.count("beam_update_in_full_pool")
        self.batch.set_beams(state, len(parents))
        return slots[: len(parents)], sources[: len(parents)]

    def _depth(self, state: RequestState) -> int:
        return len(self.batch.known(state)) - state.prompt_len


class Forking:
    """The share of samples and beams in planning a step, and in taking its result."""

    def __init__(self, lifecycle: Lifecycle, samples: Samples, beams: Beams) -> None:
        self.lifecycle, self.batch = lifecycle, lifecycle.batch
        self.samples, self.beams = samples, beams

    def plan(self, plan: StepPlan) -> None:
        """Add the siblings and the beam groups of the rows that sample in this step."""
        batch, forks, groups, forking = self.batch, [], [], []
        samples = plan.computed + plan.counts == batch.tokens.lengths[plan.slots]
        for slot in plan.slots[samples].tolist():
            state = batch.requests[slot]
            if state in batch.forking and slot == state.slots[0]:
                forking.append(state)
                if state.siblings:
                    forks += self.samples.join(state)
                elif state.search and (group := self.beams.group(state, state.search)):
                    groups.append(group)
        if forks:
            children = [batch.requests[child].handle for child, _ in forks]
            plan.handles = np.array([*plan.handles, *children], np.int64)
        plan.forks, plan.beams, plan.native = forks, groups, forking
        self.lifecycle.forking += forking

    def finish_step(
        self, plan: StepPlan, output: ModelOutput, finished: dict[RequestState, Finished]
    ) -> None:
        """Samples fork before their leader can end, and beams move on after all others."""
        assert isinstance(plan.native, list)
        forking: list[RequestState] = plan.native
        del self.lifecycle.forking[: len(forking)]
        for state in forking:
            if not state.search:
                self.samples.fork(state, finished)
        for state, how in finished.items():
            self.lifecycle.finish(state, how)
        found = {int(g.slots[0]): c for g, c in zip(plan.beams, output.candidates, strict=True)}
        for state in forking:
            if state.search:
                self.beams.take(state, state.search, found.get(state.slots[0]))
