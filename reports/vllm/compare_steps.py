"""Runs generated scenarios on the built-in engine and on vLLM, and compares them step by step.

    python reports/vllm/compare_steps.py [--seeds N] [--first-seed S] [--shrink]

A difference is explained if it goes away when vLLM takes on some of our habits (`habits.py`).
It exits 1 if one does not. Scenarios that vLLM fails, refuses or cuts short are counted apart.
"""

import argparse
import random
import runpy
import sys
from collections import Counter
from pathlib import Path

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
HABITS = runpy.run_path(str(Path(__file__).with_name("habits.py")))["HABITS"]
COLUMNS = ("start_ns", "batch_tokens", "preemptions", "running", "waiting")
COLUMNS += ("used_blocks", "cached_blocks", "shared_blocks")
FATE = ("outcome", "first_token_ns", "finish_ns", "preemptions", "cached_tokens")
VERDICTS = ("equal", "same results", "other results", "unexplained", "apart")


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
    def __init__(self, data, habits=()):
        super().__init__(None)
        self.logged, self.ended = [], {}
        scenario = Draft(data).validate(allow_plugins=False)
        system = build(scenario, self)
        self.scheduler = system.engines[0].scheduler
        for name in habits:
            HABITS[name](self.scheduler)
        system.run(Workload(scenario).requests(system.model))

    def add_steps(self, replica, steps):
        self.logged += [dict(zip(STEP_COLUMNS, row, strict=True)) for row in steps.tolist()]

    def add_sequence(self, record):
        self.ended[record.id] = record._asdict() | {"tokens": record.tokens.tolist()}

    def results(self):
        return {name: [each[key] for key in FATE] for name, each in self.ended.items()}


def on_vllm(data, habits=()):
    """None if vLLM does not serve every request."""
    try:
        theirs = Records(data | {"engine": VLLM}, habits)
    except (InputError, InvariantError):
        return None
    served = all(each["outcome"] not in ("error", "rejected") for each in theirs.ended.values())
    return theirs if served else None


def on_ours(data, theirs):
    """Without `max_model_len`, vLLM fits one to its pool, and cuts drafts at that."""
    fitted = {"max_model_len": theirs.scheduler._vllm.max_model_len}
    return Records(data | {"scheduler": data.get("scheduler", {}) | fitted})


def difference(ours, theirs):
    """The first thing that differs, in words, or None."""
    if theirs is None:
        return "vLLM does not serve it"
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
                return f"{place}: {key} is {a[key]} here and {b[key]} in vLLM"
    return None


def compare(data):
    """Its verdict, and the habits without which vLLM differs from the built-in engine."""
    if (theirs := on_vllm(data)) is None:
        return "apart", []
    ours = on_ours(data, theirs)
    if not difference(ours, theirs):
        return "equal", []
    needed = list(HABITS)
    if difference(ours, on_vllm(data, needed)):
        return "unexplained", []
    for name in HABITS:
        fewer = [other for other in needed if other != name]
        if fewer and not difference(ours, on_vllm(data, fewer)):
            needed = fewer
    return "same results" if ours.results() == theirs.results() else "other results", needed


def features(data):
    on = {
        "two steps in flight": "steps_in_flight" in data["scheduler"],
        "drafts": "speculative" in data,
        "windows": "kv_groups" in data["model"],
    }
    return ", ".join(filter(on.get, on)) or "none"


def show_unexplained(seed, data):
    def difference_left(data):
        try:
            theirs = on_vllm(data, HABITS)
            return theirs and difference(on_ours(data, theirs), theirs)
        except InputError:
            return None

    data = shrink(data, difference_left, ["cost", "model.kv_groups"])
    print(f"seed {seed}, {difference_left(data)}\n{dump_yaml(data, one_line=True)}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seeds", type=int, default=5000)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--shrink", action="store_true", help="each that is unexplained")
    arguments = parser.parse_args()
    by_features, by_habit, unexplained = {}, {name: Counter() for name in HABITS}, []
    for seed in range(arguments.first_seed, arguments.first_seed + arguments.seeds):
        data = generate(seed)
        verdict, habits = compare(data)
        by_features.setdefault(features(data), Counter())[verdict] += 1
        for name in habits:
            by_habit[name][verdict] += 1
        if verdict == "unexplained":
            unexplained.append(seed)
            if arguments.shrink:
                show_unexplained(seed, data)
    print_table("Features", VERDICTS, dict(sorted(by_features.items())))
    print_table("Habit", VERDICTS[1:3], by_habit)
    sys.exit(f"unexplained: seeds {unexplained}" if unexplained else 0)


def print_table(title, columns, rows):
    print(f"| {title} | {' | '.join(columns)} |\n|{'---|' * (len(columns) + 1)}")
    for name, counts in rows.items():
        print(f"| {name} | {' | '.join(str(counts[column]) for column in columns)} |")
    print()


if __name__ == "__main__":
    main()
