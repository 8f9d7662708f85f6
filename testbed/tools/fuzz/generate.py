"""A small scenario from a seed. Nothing here knows of faults.

Each seed first switches features on or off, so that some scenarios dwell on two or three features
and others mix a dozen. Everything is tiny, and times fall on a coarse grid, so that things collide.
"""

import random
from copy import deepcopy
from typing import Any

from testbed.core.fuzzing import prompt_len
from testbed.core.pool import blocks_for
from testbed.tools.fuzz.base import Base
from testbed.tools.fuzz.features import choose_features
from testbed.tools.fuzz.requests import STEP_MS, Requests


def generate(seed: int, base: Base) -> dict[str, Any]:
    """The same scenario for the same seed and base, in any process."""
    rng = random.Random(f"fuzz {seed}")
    data = _Scenario(rng, choose_features(rng, base), base).make(seed)
    base.profile.adapt(data, rng)
    for key, value in base.keys.items():
        _set(data, key, deepcopy(value))
    for key in ("workload", "checks", "events"):  # they read best last
        if key in data:
            data[key] = data.pop(key)
    return data


def _set(data: dict[str, Any], key: str, value: Any) -> None:
    *sections, last = key.split(".")
    for section in sections:
        data = data.setdefault(section, {})
    data[last] = value


class _Scenario:
    def __init__(self, rng: random.Random, on: dict[str, float], base: Base) -> None:
        self.rng, self.on, self.base = rng, on, base
        self.keys: dict[str, Any] = {}

    def pick(self, key: str, *values: Any) -> Any:
        """Set a key to one of `values`, unless the base has it or the engine takes none."""
        if allowed := [value for value in values if self.base.allows(key, value)]:
            self.keys[key] = self.rng.choice(allowed)
        if key in self.base.keys:
            self.keys[key] = deepcopy(self.base.keys[key])
        return self.keys.get(key)

    def make(self, seed: int) -> dict[str, Any]:
        self.pick("seed", seed % 2**64)
        vocab = self._model()
        sizes = (1, 2, 2, 3, 4) if "tiny_blocks" in self.on else (4, 5, 8, 16)
        block_size = self.pick("pool.block_size", *sizes)
        maker = Requests(self.rng, self.on, self.base, vocab, block_size)
        requests = maker.make()
        self._pool([*requests, *self._sessions(block_size)], block_size)
        self._scheduler()
        self._decode_loop(requests, block_size)
        self._serving(vocab)
        events = [*maker.events(requests), *self._replicas(requests)]
        if "shutdown" in self.on:
            how = self.rng.choice(["drain", "cancel"])
            events.append({"at_ms": self.rng.randrange(0, maker.end_ms, 5), "shutdown": how})
        if "resets" in self.on:
            for _ in range(self.rng.randint(1, 3)):
                how = self.rng.choice(["idle", "preempt"])
                events.append({"at_ms": self.rng.randrange(0, maker.end_ms, 5), "reset_cache": how})
        events = [event for event in events if self._allows_all("event", event)]
        requests = [
            {
                key: value
                for key, value in request.items()
                if self._allows_all("request", {key: value})
            }
            for request in requests
        ]
        last = {"workload.requests": requests, "checks": "full"}
        if events:
            last["events"] = sorted(events, key=lambda event: event["at_ms"])
        data: dict[str, Any] = {}
        for key, value in (self.keys | deepcopy(self.base.keys) | last).items():
            _set(data, key, value)
        return data

    def _allows_all(self, kind: str, keys: dict[str, Any]) -> bool:
        return all(self.base.allows(f"{kind}.{key}", value) for key, value in keys.items())

    def _model(self) -> int:
        sizes = (2, 3, 4, 5, 6) if "few_tokens" in self.on else (8, 16, 16, 37, 128, 256, 1100)
        vocab: int = self.pick("model.vocab_size", *sizes)
        if "no_logits" in self.on and not self.base.fixes("model.", "sampler"):
            self.pick("model.kind", "lengths")
        if "end_token" in self.on and (self.keys | self.base.keys).get("model.kind") != "lengths":
            self.pick("model.end_token", self.rng.randrange(vocab))
            self.pick("model.end_rate", 0, 0.1, 0.3)
        if "permuted_rows" in self.on:
            self.pick("model.permute_logits", True)
        return vocab

    def _sessions(self, block_size: int) -> list[dict[str, Any]]:
        """Later turns hit blocks of output. Returns each last turn, for the pool's size."""
        if "sessions" not in self.on:
            return []
        rng = self.rng
        stream = {"count": rng.randint(1, 2), "concurrency": rng.randint(1, 2)}
        stream |= {"turns": rng.randint(2, 3), "think_ms": rng.choice([0, 0, 5, 40])}
        stream |= {
            key: rng.randint(1, min(2 * block_size, 12)) for key in ("prompt_len", "max_tokens")
        }
        self.pick("workload.streams", [stream])
        last = stream["turns"] * (stream["prompt_len"] + stream["max_tokens"])
        return [{"prompt_len": last, "max_tokens": 1}] * stream["count"]

    def _pool(self, requests: list[dict[str, Any]], block_size: int) -> None:
        def blocks(request: dict[str, Any], output: int) -> int:
            rows = request.get("beam_width") or request.get("n", 1)
            shared, rest = divmod(prompt_len(request), block_size)
            return int(shared + self.rng.randint(1, rows) * blocks_for(rest + output, block_size))

        if "tiny_pool" in self.on:  # about full with a few of the requests under way
            few = self.rng.choice([2, 3] if "crowd" in self.on else [1, 1, 2])
            chosen = self.rng.choices(requests, k=few)
            longest = self.rng.choice([1, 4, 30])
            outputs = [self.rng.randint(1, min(each["max_tokens"], longest)) for each in chosen]
            size = sum(map(blocks, chosen, outputs))
        else:
            size = sum(blocks(each, each["max_tokens"]) for each in requests) + 2
        if "windows" in self.on:  # each group has a table
            size += self.rng.randint(0, size) if "tiny_pool" in self.on else 2 * size
        self.pick("pool.num_blocks", size)
        if "no_cache" in self.on and not self.base.fixes("pool.eviction"):
            self.pick("pool.prefix_cache", False)
        if not self.base.fixes("pool.plugin"):
            if "weak_hash" in self.on:
                self.pick("pool.hash_bits", 1, 2, 4)
            if "policies" in self.on:
                self.pick("pool.eviction", "lru", "lfu")

    def _scheduler(self) -> None:
        small = "small_steps" in self.on
        self.pick("scheduler.max_num_seqs", *((1, 2, 3, 4, 6, 8, 8) if small else (12, 24)))
        if small:
            self.pick("scheduler.max_num_batched_tokens", 2, 3, 4, 4, 6, 9, 16, 32)
        if "policies" in self.on:
            self.pick("scheduler.policy", "fcfs", "priority", "sjf")
            self.pick("scheduler.preemption", "last_admitted", "lowest_priority", "lowest_priority")
        if "ranking" in self.on and self.base.engine == "builtin":
            self.pick("scheduler.policy", "longest_prefix", "fair_share")
        if "priority" in self.on:
            self.pick("scheduler.policy", "priority")
            self.pick("scheduler.preemption", "lowest_priority")
        if "padding" in self.on:
            self.pick("scheduler.graph_sizes", [4], [8], [2, 4, 8], [3, 16])
        if self.rng.random() < 0.5:
            self.pick("scheduler.max_span", 2, 3, 5, 8)
        constant = {"kind": "constant", "step_ms": STEP_MS}
        self.pick("cost", {"kind": "roofline"} if "roofline" in self.on else constant)

    def _decode_loop(self, requests: list[dict[str, Any]], block_size: int) -> None:
        rng = self.rng
        if "in_flight" in self.on:
            self.pick("scheduler.steps_in_flight", 2)
        if "max_len" in self.on:  # near the length of some request, at its start or at its end
            request = rng.choice(requests)
            length = prompt_len(request) + rng.randint(0, request["max_tokens"])
            self.pick("scheduler.max_model_len", max(length, 2))
        if "drafts" in self.on and not self.base.fixes("speculative."):
            self.pick("speculative.draft_tokens", 1, 2, 3, 3, 5)
            if rng.random() > 0.3 or not self.pick("speculative.method", "ngram"):
                self.pick("speculative.acceptance", 0, 0.5, 0.7, 0.9, 1)
        if "windows" in self.on and self.keys.get("model.kind") != "lengths":
            edges = [blocks * block_size + off for blocks in (1, 1, 2, 3) for off in (-1, 0, 0, 1)]
            near, far = ({"window": max(window, 2)} for window in rng.sample(edges, 2))
            both = ["full", near]
            self.pick("model.kv_groups", both, both, both, [near], [near, "full", far])
        if "tiers" in self.on and self.keys.get("pool.prefix_cache", True):
            names = ["host", "storage"][: rng.choice([1, 1, 2])]
            self.pick("pool.tiers", [self._tier(name) for name in names])

    def _tier(self, name: str) -> dict[str, Any]:
        rng = self.rng
        tier = {"name": name, "num_blocks": rng.choice([3, 6, 20, 200, 200])}
        if rng.random() < 0.8:
            tier["latency_ms"] = rng.choice([3, 10, 15, 40])
        if rng.random() < 0.3:  # a few milliseconds a token, shared by the transfers under way
            tier["gb_per_s"] = rng.choice([0.05, 0.5])
        if "failed_loads" in self.on:
            tier["failure_rate"] = rng.choice([0.2, 0.5])
        return {key: value for key, value in tier.items() if self.base.allows(f"pool.tiers.{key}")}

    def _serving(self, vocab: int) -> None:
        rng = self.rng
        if "delays" in self.on:
            for name in ("tokenize_ms", "submit_ms", "abort_ms", "disconnect_ms", "output_ms"):
                if rng.random() < 0.5:
                    self.pick(f"delays.{name}", 3, 5, 10, 25)
            if rng.random() < 0.2:
                self.pick("delays.tokenize_ms_per_token", 0.5, 1)
        if "streaming" in self.on:
            self.pick("streaming.interval", 1, 2, 3)
            if rng.random() < 0.6:  # the run in spans then has chunks to compare
                self.pick("streaming.save_chunks", True)
        if "workers" in self.on:
            self.pick("dispatch.workers", 1, 2, 2, 3, 4)
            if rng.random() < 0.9:  # else real threads
                self.pick("dispatch.interleave_seed", rng.randrange(100))
        if "thinking" in self.on:
            self.pick("thinking.end_tokens", rng.choices(range(vocab), k=rng.randint(1, 2)))
            if rng.random() < 0.5:
                self.pick("thinking.start_token", rng.randrange(vocab))

    def _prefill_side(self) -> None:
        if self.base.engine != "builtin":  # its adapter has fitted only the decode side's keys
            return
        blocks = self.keys["pool.num_blocks"]
        choices = {
            "num_blocks": [blocks // 2 + 1, 2 * blocks],
            "max_num_seqs": [1, 3],
            "max_num_batched_tokens": [3, 64],
            "steps_in_flight": [1, 2],
        }
        for key in self.rng.sample(list(choices), 2):
            self.pick(f"replicas.prefill_settings.{key}", *choices[key])

    def _replicas(self, requests: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """Also returns the events that kill some."""
        if "replicas" in self.on or self.base.fixes("replicas.router"):
            self.pick("replicas.count", 2, 3)
            self.pick(
                "replicas.router", "round_robin", "least_loaded", "prefix_aware", "cache_aware"
            )
        if "handoff" in self.on:
            self.pick("replicas.prefill", 1, 1, 2)
            self.pick("replicas.transfer.latency_ms", 0, 5, 15, 40)
            if self.rng.random() < 0.3:
                self._prefill_side()
            if self.rng.random() < 0.2:
                self.pick("replicas.transfer.gb_per_s", 0.05, 0.5)
            if "outages" in self.on:
                self.pick("replicas.transfer.failure_rate", 0, 0.3)
        if "outages" not in self.on:
            return []
        if self.rng.random() < 0.3:
            self.pick("streaming.crash_after", *range(1, 12))
        keys = self.keys | self.base.keys
        total = keys.get("replicas.count", 1) + keys.get("replicas.prefill", 0)
        events = []
        for request in self.rng.choices(requests, k=self.rng.randint(0, 2)):
            at_ms = request["at_ms"] + self.rng.choice([0, 5, 12, 15, 20, 40])
            replica = max(self.rng.choices(range(total), k=2))  # prefill replicas come last
            events.append({"at_ms": at_ms, "kill_replica": replica})
        return events
