"""What the fuzzer may ask of SGLang, and which of SGLang's own options it varies."""

import math
from random import Random
from typing import Any

from testbed.adapters.sglang import version
from testbed.adapters.sglang.findings import KNOWN
from testbed.core.fuzzing import FuzzProfile, ScenarioData
from testbed.core.pool import blocks_for

LACKS = frozenset(
    {
        "scheduler.policy=sjf",
        "pool.hash_bits",
        "pool.plugin",
        "pool.tiers.failure_rate",
        "replicas.prefill",
    }
    | {"request.beam_width", "request.embedding", "request.guided"}
)
COUNTERS = {
    "blocks_replaced": "a running row's blocks gave way to equal ones in the radix tree",
    "mixed_batch": "decodes ran in a prefill batch",
    "output_cut": "SGLang lowered a request's max_tokens to fit the pool",
}
_PREFILL_STEPS, _DECODE_STEPS = 10, 14  # about the most in a shortened scenario
_LEAST_LOAD = 10  # tokens; HiCache computes fewer again
_OPTIONS: dict[str, list[Any]] = {
    "max_queued_requests": [1, 3],
    "max_running_requests_cap": [1, 2],
    "prefill_max_requests": [1, 2],
    "prefill_decode_interval": [1, 3],
    "prefill_decode_interval_min_bs": [2],
    "min_free_slots_delay": [2],
    "radix_eviction_policy": ["slru", "priority", "tlru"],
    "SGLANG_DISABLE_OVERLAP_AFTER_PREFILL": [True],
}


def adapt(scenario: ScenarioData, rng: Random) -> None:
    limits, pool = scenario.setdefault("scheduler", {}), scenario["pool"]
    if rng.random() < 0.6:  # drafts double a seed's time, as Triton interprets a kernel for them
        scenario.pop("speculative", None)
    size, places = pool["block_size"], scenario.get("speculative", {}).get("draft_tokens", 0) + 1
    # Admission keeps a page spare, and the longest prompt is 6 tokens short of the pool.
    pool["num_blocks"] += 1 + blocks_for(6, size)
    args = {key: rng.choice(values) for key, values in _OPTIONS.items() if rng.random() < 0.06}
    if args.get("radix_eviction_policy") == "tlru":
        args["radix_eviction_policy_config"] = {"threshold": 8, "next_prompt_estimate": 2}
    _choose_policy(limits, pool.get("prefix_cache", True), rng, args)
    _choose_window(scenario, rng, args)
    _choose_tier(pool, rng, args)
    _aim_at_admission(scenario, rng)
    if rng.random() < (0.7 if "tiers" in pool else 0.3 if "kv_groups" in scenario["model"] else 0):
        _evict_and_come_back(scenario, rng, args)
    if rng.random() < 0.95:
        _shorten(scenario)
    if "max_num_batched_tokens" in limits:
        limits["max_num_batched_tokens"] = max(limits["max_num_batched_tokens"], size, places)
    for request in scenario["workload"]["requests"]:  # min_tokens needs logits at every place
        if scenario["model"].get("kind") == "lengths" or "max_thinking_tokens" in request:
            request.get("sampling", {}).pop("min_tokens", None)
    if rng.random() < 0.3:
        args["enable_mixed_chunk"] = True
    if rng.random() < 0.5:  # admission reserves so much for outputs that retraction is rare
        args["schedule_conservativeness"] = rng.choice([0.01, 0.01, 0.3])
    if rng.random() < 0.3:
        args["SGLANG_RETRACT_DECODE_STEPS"] = 1
    if rng.random() < 0.5:
        args["SGLANG_UNIFIED_RADIX_TREE_CORE_BACKEND"] = "python"
    if args:
        scenario.setdefault("engine", {})["args"] = args


def _prompt_len(request: dict[str, Any]) -> int:
    return int(request.get("prompt_len") or len(request["prompt"]))


def _shorten(scenario: ScenarioData) -> None:
    """SGLang's steps are slow, and a long queue that drains through a narrow batch shows little."""
    limits, requests = scenario["scheduler"], scenario["workload"]["requests"]
    at_once = limits.get("max_num_seqs", len(requests))
    if "max_num_batched_tokens" in limits:
        least = sum(map(_prompt_len, requests)) // _PREFILL_STEPS
        limits["max_num_batched_tokens"] = max(limits["max_num_batched_tokens"], least)
        at_once = min(at_once, limits["max_num_batched_tokens"])
    steps = _DECODE_STEPS // (2 if "speculative" in scenario else 1)
    longest = max(steps // math.ceil(len(requests) / at_once), 2)
    for request in requests:
        request["max_tokens"] = (request["max_tokens"] - 1) % longest + 1


def _aim_at_admission(scenario: ScenarioData, rng: Random) -> None:
    requests = scenario["workload"]["requests"]
    if rng.random() < 0.15:  # it knows such a request's length, and packs the pool more tightly
        for request in rng.choices(requests, k=2 * len(requests)):
            request["ignore_eos"] = True
    if rng.random() < 0.1:  # a pause in the longest prefill, which may be between two chunks
        at_ms = max(requests, key=_prompt_len)["at_ms"] + rng.choice([5, 15, 25])
        scenario.setdefault("events", []).append({"at_ms": at_ms, "reset_cache": "preempt"})


def _evict_and_come_back(scenario: ScenarioData, rng: Random, args: dict[str, Any]) -> None:
    """A load from the host, or a hit on a prefix that has lost its window, needs a prompt that
    returns after its eviction. Chance seldom brings that about."""
    pool, requests = scenario["pool"], scenario["workload"]["requests"]
    del requests[2:]
    for section, key in (scenario["workload"], "streams"), (scenario["scheduler"], "max_model_len"):
        section.pop(key, None)
    scenario["events"] = [event for event in scenario.get("events", ()) if "reset_cache" in event]
    size, vocab = pool["block_size"], scenario["model"]["vocab_size"]
    shortest = size + 1
    if "tiers" in pool:
        shortest = blocks_for(_LEAST_LOAD, size) * size
        least = shortest // size + 4
        if "kv_groups" in scenario["model"]:
            pool["num_blocks"] = max(pool["num_blocks"], 2 * least)
        else:
            pool["num_blocks"] = rng.randint(least, 2 * least)
        pool["tiers"][0]["num_blocks"] += rng.choice([1, 3, 3]) * pool["num_blocks"]
    pages = pool["num_blocks"]
    if "kv_groups" in scenario["model"]:
        ratio = args.get("swa_full_tokens_ratio", 0.8)
        pages = int(pages * (1 if "tiers" in pool else ratio) / (1 + ratio))
    longest = max(min((pages - 3) * size, 200), 2)
    prompt = rng.choices(range(vocab), k=rng.randint(min(shortest, longest), longest))
    at_ms = max(request["at_ms"] for request in requests) + 100
    requests.append({"id": "first", "at_ms": at_ms - 70, "prompt": prompt, "max_tokens": 1})
    evicts = {"id": "evicts", "at_ms": at_ms, "prompt_len": longest, "max_tokens": 4}
    if rng.random() < 0.5:  # with two steps in flight, it then frees pages that one still writes
        evicts["abort_after_ms"] = rng.choice([5, 15])
    requests.append(evicts)
    for number in range(rng.randint(1, 2)):
        shared = prompt[: rng.choice([len(prompt), len(prompt), rng.randint(1, len(prompt))])]
        again = {"id": f"again{number}", "at_ms": at_ms + rng.choice([5, 5, 25, 60])}
        again |= {"prompt": [*shared, 0], "max_tokens": 2}
        if rng.random() < 0.15:
            again["abort_after_ms"] = rng.choice([5, 10, 20, 40])
        requests.append(again)


def _choose_policy(limits: dict[str, Any], cached: bool, rng: Random, args: dict[str, Any]) -> None:
    policies = ["lpm", "lof"] + ["shortest-prefill-first"] * cached
    if limits.get("policy") != "priority":
        limits.pop("preemption", None)
        policies += ["lpm", "dfs-weight", "random", "hrrn"]
    elif rng.random() < 0.7:
        args["disable_priority_preemption"] = False
        args["priority_scheduling_preemption_threshold"] = 0
        if rng.random() < 0.5:  # it preempts only from a batch that is full
            limits["max_num_seqs"] = rng.choice([1, 2, 3])
    if rng.random() < 0.3:
        args["schedule_policy"] = policy = rng.choice(policies)
        if policy == "shortest-prefill-first":
            args["shortest_prefill_aging_factor"] = rng.choice([0.0, 0.5])


def _choose_window(scenario: ScenarioData, rng: Random, args: dict[str, Any]) -> None:
    model, pool = scenario["model"], scenario["pool"]
    windows = [group["window"] for group in model.pop("kv_groups", ()) if isinstance(group, dict)]
    if not windows:
        return
    window, ratio = max(windows[0], 2), 0.8
    model["kv_groups"] = ["full", {"window": window}]
    if rng.random() < 0.8:  # by default it frees a window's blocks once in 128 steps
        args["SGLANG_SWA_EVICTION_INTERVAL"] = rng.choice([1, 1, 2, pool["block_size"]])
    if rng.random() < 0.3:
        args["SGLANG_OPT_RELEASE_PREFILL_SWA"] = True
    if rng.random() < 0.7:
        args["swa_full_tokens_ratio"] = ratio = rng.choice([0.1, 0.1, 0.25, 0.5, 1.0])
    # It starts with one page more than a window, and most such pools stall at once.
    least = blocks_for(window, pool["block_size"]) + rng.choice([2, 3, 4, 6])
    pool["num_blocks"] = max(
        pool["num_blocks"] * 3 // 2, math.ceil(least * (1 + ratio) / ratio) + 1
    )


def _choose_tier(pool: dict[str, Any], rng: Random, args: dict[str, Any]) -> None:
    if not pool.get("prefix_cache", True):
        pool.pop("tiers", None)
    if "tiers" in pool:
        del pool["tiers"][1:]
        pool["tiers"][0]["num_blocks"] += 1
        if rng.random() < 0.2:
            args["hicache_write_policy"] = "write_through_selective"


PROFILE = FuzzProfile(version(), LACKS, adapt, COUNTERS, KNOWN)
