"""A pool and a runner driven by hand, with no scheduler."""

import numpy as np

import testbed
from testbed.core.plan import Sampling, Sequences, Span
from testbed.pool import create_pool
from testbed.runners import make_runner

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
        self.sequences = Sequences(slots)
        self.runner = make_runner(model, self.sequences, self.pool, backend, **options)

    def admit(self, slot, prompt, sampling=FILTERED, seed=None, room=64):
        hits = self.pool.match(slot, prompt)
        self.open(slot, prompt, hits, sampling, seed, room)
        return hits

    def open(self, slot, prompt, computed, sampling=FILTERED, seed=None, room=64):
        self.sequences.open(
            slot,
            prompt,
            prompt_len=len(prompt),
            max_len=len(prompt) + room,
            computed=computed,
            sampling=sampling,
            seed=slot if seed is None else seed,
        )

    def extend(self, slots, steps=1, chunk=2**20):
        slots = ints(*slots)
        counts = np.minimum(self.sequences.length[slots] - self.sequences.computed[slots], chunk)
        usage = np.empty((steps, 3), np.int64)
        done = self.pool.extend_span(slots, counts, steps, usage)
        assert done == steps
        return slots, counts

    def run(self, slots, steps=1, chunk=2**20, **extras):
        slots, counts = self.extend(slots, steps, chunk)
        output = self.runner.run(Span(slots, counts, steps, **extras))
        self.pool.insert_span(slots, self.sequences.tokens, steps)
        return output

    def reparent(self, slots, parents, copy=True):
        copies = self.pool.reparent(ints(*slots), ints(*parents))
        if copy:
            self.runner.copy_blocks(copies[:, 0], copies[:, 1])

    def release(self, slot):
        self.runner.verify(slot)
        self.pool.release(ints(slot))

    def output(self, slot):
        return self.sequences.known(slot)[self.sequences.prompt_len[slot] :].tolist()
