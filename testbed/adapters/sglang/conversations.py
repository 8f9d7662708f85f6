"""Branching conversations over HiCache, whose nodes go to the host and come back in parts."""

from random import Random
from typing import Any

from testbed.core.fuzzing import ScenarioData, prompt_len
from testbed.core.pool import blocks_for


def converse(scenario: ScenarioData, rng: Random, args: dict[str, Any]) -> None:
    """Replaces the requests and the pools of a scenario that has a tier."""
    pool, limits = scenario["pool"], scenario["scheduler"]
    size = pool["block_size"] = rng.choice([1, 1, 2, 4])
    span = rng.choice([2, 4, 8, 12])  # in blocks. Admission's margins hide a short window's lock
    window, pages = span * size + rng.randint(0, 1), rng.randint(2 * span, 4 * span) + 4
    limits["max_num_batched_tokens"] = rng.choice([1, 2, 8, 8]) * span * size
    limits["max_num_seqs"] = rng.choice([1, 2, 4, 4])
    limits.pop("max_model_len", None)
    talk = _Talk(rng, scenario["model"]["vocab_size"], span * size)
    host, roomy = rng.choice([0.5, 1, 2, 4]), rng.choice([0, 0, 1, 3])
    if rng.random() < 0.3:  # later turns meet its copies under way
        pool["tiers"][0]["latency_ms"] = 25
    if (opening := rng.random()) < 0.25 and span >= 8:
        talk.return_to_half_a_window(rng.randint(4, span) * size)
        host, roomy, pages = 4, 3, 2 * span + 4
        limits |= {"max_num_seqs": 4, "max_num_batched_tokens": 2 * span * size}
    elif opening < 0.1:
        talk.return_during_the_store()
        host, roomy, pages, pool["tiers"][0]["latency_ms"] = 4, 3, 8 * span + 8, 100
    else:
        talk.wander()
        if rng.random() < 0.5:  # it leaves a node off the host until its second hit
            args["hicache_write_policy"] = "write_through_selective"
    longest = blocks_for(max(map(prompt_len, talk.requests)) + 3, size)
    full = (1 + roomy) * longest + 2 + blocks_for(6, size)
    if opening < 0.85:
        full = max(full, pages)
        scenario["model"]["kv_groups"] = ["full", {"window": window}]
        args["swa_full_tokens_ratio"] = pages / full
        pool["num_blocks"] = full + pages + 1
    else:
        scenario["model"].pop("kv_groups", None)
        pool["num_blocks"] = full
    pool["tiers"][0]["num_blocks"] = int(host * pool["num_blocks"]) + 2
    if limits.get("policy") != "priority" and rng.random() < 0.3:
        args["schedule_policy"] = "shortest-prefill-first"  # a prompt may join a chunk's batch
    scenario["workload"] = {"requests": talk.requests}
    for key in "events", "speculative":
        scenario.pop(key, None)


class _Talk:
    def __init__(self, rng: Random, vocab: int, window: int) -> None:
        self.rng, self.vocab, self.window = rng, vocab, window
        self.requests: list[dict[str, Any]] = []

    def say(self, after_ms: int, prefix: list[int], more: int, max_tokens: int = 1) -> list[int]:
        prompt = prefix + self.rng.choices(range(self.vocab), k=more)
        at_ms = after_ms + (self.requests[-1]["at_ms"] if self.requests else 0)
        request = {"id": f"turn{len(self.requests)}", "at_ms": at_ms, "prompt": prompt}
        self.requests.append(request | {"max_tokens": max_tokens})
        return prompt

    def wander(self) -> None:
        """Each turn repeats, continues or leaves an earlier one, by up to two windows."""
        rng, window = self.rng, self.window
        for _ in range(rng.randint(8, 12)):
            known = self.requests and rng.random() < 0.75
            prefix = rng.choice(self.requests)["prompt"] if known else []
            if rng.random() < 0.3 or len(prefix) > 4 * window:
                prefix = prefix[: rng.randint(0, len(prefix))]
            more = rng.choice([0, 1, rng.randint(1, window), rng.randint(1, 2 * window)])
            more += 0 if prefix else window
            self.say(rng.choice([0, 0, 10, 60, 60]), prefix, more, rng.choice([1, 1, 1, 3]))

    def return_to_half_a_window(self, running: int) -> None:
        """A running request has pushed the older part of a hit's window to the host."""
        rng, window = self.rng, self.window
        first = self.say(0, [], 2 * window)
        self.say(100, [], running, 3)
        self.say(rng.choice([5, 15]), first[: -rng.randint(1, window // 4)], rng.randint(1, 2))

    def return_during_the_store(self) -> None:
        """The second turn gives part of a node a window, while the node is on its way out."""
        first = self.say(0, [], 4 * self.window, 3)
        self.say(15, first[: self.rng.randint(2, 3) * self.window], 1, 3)
