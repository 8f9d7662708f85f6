"""A pool and a runner driven by hand, with no scheduler."""

import numpy as np

import testbed
from testbed.core.plan import Sampling
from testbed.core.step import NewRequest, StepPlan
from testbed.core.token_store import TokenStore
from testbed.pool import create_pool
from testbed.runners import create_runner

FILTERED = Sampling(temperature=1.3, top_k=20, top_p=0.9)


def ints(*values):
    return np.array(values, np.int32)


def prompt_of(length, vocab=64, seed=0):
    return np.random.default_rng([length, seed]).integers(0, vocab, length, np.int32)


def alone(model, prompt, count, seed, sampling=FILTERED, **edits):
    """A sequence's tokens from the model's plain statement, with no pool and no runner."""
    tokens = list(prompt)
    for position in range(count):
        history = {"history": [tokens], "prompt_len": len(prompt)} if edits else {}
        result = testbed.sample(
            model.logits(tokens)[None],
            sampling.temperature,
            sampling.top_k,
            sampling.top_p,
            sampling.min_p,
            seed=np.array([seed], np.uint64),
            position=position,
            backend="cpu",
            **history | edits,
        )
        tokens.append(int(result.tokens[0]))
    return tokens[len(prompt) :]


class Rig:
    def __init__(self, model, backend="cpu", blocks=64, block_size=4, slots=8, **options):
        self.pool = create_pool(blocks, block_size, backend)
        self.runner = create_runner(model, slots, blocks, block_size, backend, **options)
        self.history, self.new = TokenStore(slots), []
        self.computed, self.prompt_len = np.zeros((2, slots), np.int32)

    def admit(self, slot, prompt, sampling=FILTERED, seed=None, room=2**20):
        hits = self.pool.match(slot, prompt)
        self.open(slot, prompt, hits, sampling, seed, room)
        return hits

    def open(self, slot, prompt, computed, sampling=FILTERED, seed=None, room=2**20):
        sizes = len(prompt), len(prompt) + room, computed
        self.new.append(NewRequest(slot, prompt, *sizes, sampling, slot if seed is None else seed))
        self.history.set(slot, prompt)
        self.computed[slot], self.prompt_len[slot] = computed, len(prompt)

    def plan(self, slots, steps=1, chunk=2**20, **extras):
        slots, new, self.new = ints(*slots), self.new, []
        counts = np.minimum(self.history.lengths[slots] - self.computed[slots], chunk)
        return StepPlan(
            slots, self.computed[slots], ints(*counts), self.pool, steps, new=new, **extras
        )

    def run(self, slots, steps=1, chunk=2**20, **extras):
        plan, usage = self.plan(slots, steps, chunk, **extras), np.empty((steps, 3), np.int64)
        assert self.pool.reserve(plan.slots, plan.counts, steps, usage) == steps
        output = self.runner.execute(plan)
        self.pool.extend_span(plan.slots, plan.counts, output.steps, usage)
        self.take(plan, output)
        known = self.history
        self.pool.insert_tokens(plan.slots, known.data, known.starts, output.steps, known.lengths)
        return output

    def take(self, plan, output):
        slots = [*plan.slots, *(child for child, _ in plan.forks)]
        for slot, tokens in zip(slots, output.tokens.T, strict=True):
            self.history.append(slot, tokens[tokens >= 0])
        self.computed[plan.slots] += plan.counts + output.steps - 1

    def reparent(self, slots, parents, copy=True):
        copies = self.pool.reparent(ints(*slots), ints(*parents))
        if copy:
            self.runner.copy_blocks(copies)

    def overwrite(self, source, target):
        """Copy the first block of one slot over that of another."""
        self.runner.copy_blocks(ints([self.pool.table(source)[0], self.pool.table(target)[0]]))

    def release(self, slot):
        self.pool.release(ints(slot))

    def holds_its_kv(self, slot):
        wanted = self.runner.model.kv(self.history.get(slot)[: self.computed[slot]])
        found = self.runner.read_blocks(self.pool.table(slot)).reshape(-1)
        return (found[: len(wanted)] == wanted).all()

    def output(self, slot):
        return self.history.get(slot)[self.prompt_len[slot] :].tolist()
