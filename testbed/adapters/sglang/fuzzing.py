"""What the fuzzer may ask of SGLang, and which of SGLang's own options it varies."""

import math
from random import Random
from typing import Any

from testbed.adapters.sglang import version
from testbed.adapters.sglang.conversations import converse
from testbed.adapters.sglang.findings import KNOWN
from testbed.adapters.sglang.traffic import shape_traffic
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
    shape_traffic(scenario, rng, args)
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
    if "tiers" in pool and rng.random() < 0.25:
        converse(scenario, rng, args)
    if args:
        scenario.setdefault("engine", {})["args"] = args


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
