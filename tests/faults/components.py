"""Users' components, sound and broken, for the fuzzer to try."""

import os

import numpy as np

import testbed
from testbed.pool import PlainPool


class OldestFirst:
    def __init__(self):
        self.blocks = {}

    def add(self, block, hits, depth):
        self.blocks[block] = None

    def remove(self, block):
        del self.blocks[block]

    def evict(self):
        self.remove(block := next(iter(self.blocks)))
        return block


class NeverForgets(OldestFirst):
    def evict(self):
        return next(iter(self.blocks))


class IgnoresSalt(PlainPool):
    def match(self, seq, tokens, salt=None):
        return super().match(seq, tokens)


class ExtendsRowByRow(PlainPool):
    def extend(self, seqs, counts):
        for row in range(len(seqs)):
            super().extend(seqs[row : row + 1], counts[row : row + 1])


class Raises:
    def key(self, request):
        return 1 / (request.max_tokens - 3)


class Loops:
    def key(self, request):
        while True:
            pass


class Dies:
    def key(self, request):
        return os._exit(3) if request.max_tokens == 3 else 0


def own_generator(logits, temperature=1.0, top_k=0, top_p=1.0):
    uniforms = np.random.default_rng(0).random(len(logits))
    return testbed.sample(logits, temperature, top_k, top_p, uniforms=uniforms, backend="cpu")


def keeps_one_more(logits, temperature=1.0, top_k=0, seed=0, position=0):
    top_k = np.where(np.asarray(top_k) > 0, np.asarray(top_k) + 1, 0)
    return testbed.sample(logits, temperature, top_k, seed=seed, position=position, backend="cpu")
