"""Runs generated scenarios on the built-in engine and on vLLM, and compares them step by step.

    python reports/vllm/compare_steps.py [--seeds N] [--first-seed S] [--shrink]

Scenarios that vLLM fails, refuses or cuts short are counted apart.
"""

import argparse
import random
from collections import Counter

from testbed.build import build
from testbed.core.errors import InputError, InvariantError
from testbed.core.records import STEP_COLUMNS
from testbed.results.recorder import RunRecorder
from testbed.scenario.read import Draft
from testbed.scenario.workload import Workload
from testbed.scenario.yaml_io import dump_yaml
from testbed.tools.fuzz.shrink import shrink

# Ours caches every block of a window, which vLLM does only when asked to.
VLLM = {"kind": "vllm", "args": {"prefix_cache_retention_interval": None}}
COLUMNS = ("start_ns", "batch_tokens", "preemptions", "running", "waiting")
COLUMNS += ("used_blocks", "cached_blocks", "shared_blocks")
FATE = ("outcome", "first_token_ns", "finish_ns", "preemptions", "cached_tokens")


def generate(seed):
    rng = random.Random(seed)
    size, vocab = rng.choice([2, 4, 8]), rng.choice([4, 256])
    stems = [rng.choices(range(vocab), k=6 * size) for _ in range(2)]
    requests = []
    for name in "abcdefg"[: rng.randint(2, 7)]:
        prompt = rng.choice(stems)[: rng.randint(1, 6 * size)] + [0] * rng.randint(0, 3)
        request = {"id": name, "at_ms": rng.randrange(0, 80, 5), "prompt": prompt}
        request |= {"max_tokens": rng.randint(1, 12), "priority": rng.randint(0, 2)}
        if rng.random() < 0.15:
            request["stop_token_ids"] = [rng.randrange(4)]
        if rng.random() < 0.1:
            request["abort_after_ms"] = rng.randrange(5, 100, 5)
        requests.append(request)
    budget = rng.choice([6, 9, 16, 64])
    limits = {"max_num_seqs": rng.randint(2, 6), "max_num_batched_tokens": budget}
    data = {"model": {"vocab_size": vocab}, "scheduler": limits}
    if rng.random() < 0.5:
        limits["steps_in_flight"] = 2
    if rng.random() < 0.3:
        limits |= {"policy": "priority", "preemption": "lowest_priority"}
    if rng.random() < 0.3:
        proposer = rng.choice([{"acceptance": 0.6}, {"acceptance": 1}, {"method": "ngram"}])
        data["speculative"] = {"draft_tokens": rng.randint(1, 3), **proposer}
    longest = max(len(each["prompt"]) + each["max_tokens"] for each in requests)
    blocks = (longest + 4) // size + 1
    if rng.random() < 0.3:
        data["model"]["kv_groups"] = ["full", {"window": rng.randint(2, 3 * size)}]
        blocks = 2 * blocks + 1
    data["pool"] = {"block_size": size, "num_blocks": blocks + rng.choice([0, 2, blocks, 100])}
    data["cost"] = {"kind": "constant", "step_ms": 10}
    return data | {"workload": {"requests": sorted(requests, key=lambda each: each["at_ms"])}}


class Records(RunRecorder):
    def __init__(self, data):
        super().__init__(None)
        self.logged, self.ended = [], {}
        scenario = Draft(data).validate(allow_plugins=False)
        system = build(scenario, self)
        system.run(Workload(scenario).requests(system.model))

    def add_steps(self, replica, steps):
        self.logged += [dict(zip(STEP_COLUMNS, row, strict=True)) for row in steps.tolist()]

    def add_sequence(self, record):
        self.ended[record.id] = record._asdict() | {"tokens": record.tokens.tolist()}


def difference(data):
    """The first thing that differs and where, or None."""
    try:
        theirs = Records(data | {"engine": VLLM})
    except (InputError, InvariantError):
        return "apart", ""
    if any(each["outcome"] in ("error", "rejected") for each in theirs.ended.values()):
        return "apart", ""
    ours = Records(data)
    pairs = [
        (f"step {at}", COLUMNS, *two)
        for at, two in enumerate(zip(ours.logged, theirs.logged, strict=False))
    ]
    for name, record in ours.ended.items():
        pairs.append((f"request {name}", (*FATE, "tokens"), record, theirs.ended[name]))
    pairs.append(("the run", ["steps"], {"steps": len(ours.logged)}, {"steps": len(theirs.logged)}))
    for place, keys, a, b in pairs:
        for key in keys:
            if a[key] != b[key]:
                return key, f"{place}: {key} is {a[key]} here and {b[key]} in vLLM"
    return None


def features(data):
    on = {
        "two steps in flight": "steps_in_flight" in data["scheduler"],
        "drafts": "speculative" in data,
        "windows": "kv_groups" in data["model"],
    }
    return ", ".join(filter(on.get, on)) or "none"


def show_shrunk(data, key):
    data = shrink(data, lambda smaller: (difference(smaller) or [None])[0] == key, ["cost"])
    print(f"{difference(data)[1]}\n{dump_yaml(data, one_line=True)}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seeds", type=int, default=5000)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--shrink", action="store_true", help="one scenario of each kind")
    arguments = parser.parse_args()
    counts = {}
    for seed in range(arguments.first_seed, arguments.first_seed + arguments.seeds):
        data = generate(seed)
        key, _ = difference(data) or ("equal", "")
        if arguments.shrink and key not in ("equal", "apart", *sum(counts.values(), Counter())):
            show_shrunk(data, key)
        counts.setdefault(features(data), Counter())[key] += 1
    print("| Features | Equal | Apart | First difference |\n|---|---|---|---|")
    for name, found in sorted(counts.items()):
        equal, apart = found.pop("equal", 0), found.pop("apart", 0)
        others = ", ".join(f"`{key}` {count}" for key, count in found.most_common())
        print(f"| {name} | {equal} | {apart} | {others} |")


if __name__ == "__main__":
    main()
