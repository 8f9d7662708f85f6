"""The scheduler and its pool against a plain statement of vLLM's loop, step by step."""

import random
from collections import Counter
from dataclasses import dataclass, field

import pytest

from tests.support.runs import column, request, simulate


@dataclass(eq=False)
class Sequence:
    name: str
    at_ms: int
    tokens: list  # the prompt and all of the output to come
    known: int
    computed: int = 0
    table: list = field(default_factory=list)
    cached: int | None = None


class PlainLoop:
    def __init__(self, blocks, size, max_seqs, budget):
        self.size, self.max_seqs, self.budget = size, max_seqs, budget
        self.free, self.refs = list(range(blocks)), Counter()
        self.keys = {}  # by block, oldest first
        self.waiting, self.running = [], []

    def run(self, arrivals):
        """Yields each step's tokens, running, waiting, free and cached blocks, and preemptions."""
        now = 0
        while arrivals or self.waiting or self.running:
            if not (self.waiting or self.running):
                now = max(now, arrivals[0].at_ms)
            while arrivals and arrivals[0].at_ms <= now:
                self.waiting.append(arrivals.pop(0))
            tokens, preempted = self.schedule()
            cached = sum(block in self.keys for block in self.free)
            counts = len(self.running), len(self.waiting), len(self.free) - cached, cached
            yield [tokens, *counts, preempted]
            now += 10
            for seq in list(self.running):
                seq.known += seq.computed == seq.known
                if seq.known == len(seq.tokens):
                    self.release(seq)

    def schedule(self):
        left, preempted = self.budget, 0
        for seq in self.running:
            count = min(seq.known - seq.computed, left)
            while seq in self.running and self.lacks(seq, seq.computed + count) > len(self.free):
                self.waiting.insert(0, self.running[-1])
                self.release(self.running[-1])
                preempted += 1
            if seq in self.running:
                left -= self.compute(seq, count)
        while self.waiting and left and not preempted and len(self.running) < self.max_seqs:
            seq = self.waiting[0]
            hits = self.hits(seq)
            if self.lacks(seq, seq.known) - sum(self.refs[b] > 0 for b in hits) > len(self.free):
                break
            self.running.append(self.waiting.pop(0))
            self.free = [block for block in self.free if block not in hits]
            self.refs.update(hits)
            seq.table, seq.computed = hits, len(hits) * self.size
            seq.cached = seq.computed if seq.cached is None else seq.cached
            left -= self.compute(seq, min(seq.known - seq.computed, left))
        return self.budget - left, preempted

    def lacks(self, seq, tokens):
        return -(-tokens // self.size) - len(seq.table)

    def hits(self, seq):
        found = []
        for end in range(self.size, seq.known, self.size):
            holders = [block for block, key in self.keys.items() if key == seq.tokens[:end]]
            if not holders:
                break
            found.append(holders[0])
        return found

    def compute(self, seq, count):
        seq.computed += count
        for _ in range(self.lacks(seq, seq.computed)):
            seq.table.append(block := self.free.pop(0))
            self.refs[block] = 1
            self.keys.pop(block, None)
        for depth, block in enumerate(seq.table[: seq.computed // self.size], 1):
            self.keys.setdefault(block, seq.tokens[: depth * self.size])
        return count

    def release(self, seq):
        self.running.remove(seq)
        self.refs.subtract(seq.table)
        freed = [block for block in reversed(seq.table) if not self.refs[block]]
        blank, keyed = ([b for b in freed if (b in self.keys) == kind] for kind in (False, True))
        self.free = blank + self.free + keyed
        seq.table, seq.computed = [], 0


@pytest.mark.parametrize("first_seed", [0, 40])
def test_every_step_is_that_of_the_plain_loop(first_seed):
    preemptions = hits = 0
    for seed in range(first_seed, first_seed + 40):
        draw = random.Random(seed)
        size, max_seqs, budget = draw.choice([1, 2, 4]), draw.randint(1, 6), draw.randint(6, 30)
        blocks = 32 // size + draw.randint(0, 8)
        stems = [[draw.randrange(3) for _ in range(16)] for _ in range(2)]
        requests = [
            request(
                f"r{i:02}",
                max_tokens=draw.randint(1, 16),
                prompt=draw.choice(stems)[: draw.randint(1, 16)],
                at_ms=at_ms,
            )
            for i, at_ms in enumerate(sorted(draw.choices(range(0, 400, 5), k=14)))
        ]
        run = simulate(
            *requests,
            checks="cheap",
            model={"vocab_size": 3},  # so that outputs often repeat other prompts and outputs
            pool={"num_blocks": blocks, "block_size": size},
            scheduler={"max_num_seqs": max_seqs, "max_num_batched_tokens": budget},
        )
        out = column(run, "tokens")
        sequences = [
            Sequence(r["id"], r["at_ms"], r["prompt"] + out[r["id"]], len(r["prompt"]))
            for r in requests
        ]
        wanted = list(PlainLoop(blocks, size, max_seqs, budget).run(list(sequences)))
        names = "batch_tokens running waiting free_blocks cached_blocks preemptions"
        assert run.steps[names.split()].to_numpy().tolist() == wanted, seed
        assert column(run, "cached_tokens") == {seq.name: seq.cached for seq in sequences}, seed
        preemptions += run.summary["preemptions"]
        hits += run.summary["cached_tokens"]
    assert preemptions > 40 and hits > 1000
