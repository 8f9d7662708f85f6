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
_OPTIONS: dict[str, list[Any]] = {
    "max_queued_requests": [1, 3],
    "max_running_requests_cap": [1, 2],
    "max_prefill_tokens": [1, 8, 32],
    "prefill_max_requests": [1, 2],
    "prefill_decode_interval": [1, 3],
    "prefill_decode_interval_min_bs": [2],
    "min_free_slots_delay": [2],
    "radix_eviction_policy": ["slru", "priority"],
    "SGLANG_DISABLE_OVERLAP_AFTER_PREFILL": [True],
}


def adapt(scenario: ScenarioData, rng: Random) -> None:
    limits, pool = scenario.setdefault("scheduler", {}), scenario["pool"]
    size, places = pool["block_size"], scenario.get("speculative", {}).get("draft_tokens", 0) + 1
    if "max_num_batched_tokens" in limits:
        limits["max_num_batched_tokens"] = max(limits["max_num_batched_tokens"], size, places)
    # Admission keeps a page spare, and the longest prompt is 6 tokens short of the pool.
    pool["num_blocks"] += 1 + blocks_for(6, size)
    args = {key: rng.choice(values) for key, values in _OPTIONS.items() if rng.random() < 0.06}
    _choose_policy(limits, pool.get("prefix_cache", True), rng, args)
    _choose_window(scenario, rng, args)
    if not pool.get("prefix_cache", True):
        pool.pop("tiers", None)
    if "tiers" in pool:
        del pool["tiers"][1:]
        pool["tiers"][0]["num_blocks"] += 1
        if rng.random() < 0.2:
            args["hicache_write_policy"] = "write_through_selective"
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


def _choose_policy(limits: dict[str, Any], cached: bool, rng: Random, args: dict[str, Any]) -> None:
    policies = ["lpm", "lof"]
    if limits.get("policy") != "priority":
        limits.pop("preemption", None)
        policies += ["lpm", "dfs-weight", "random", "hrrn"]
        policies += ["shortest-prefill-first"] * cached
    elif rng.random() < 0.7:
        args |= {"disable_priority_preemption": False}
        args |= {"priority_scheduling_preemption_threshold": 0}
    if rng.random() < 0.3:
        args["schedule_policy"] = rng.choice(policies)


def _choose_window(scenario: ScenarioData, rng: Random, args: dict[str, Any]) -> None:
    model, pool = scenario["model"], scenario["pool"]
    windows = [group["window"] for group in model.pop("kv_groups", ()) if isinstance(group, dict)]
    if not windows:
        return
    window, ratio = max(windows[0], 2), 0.8
    model["kv_groups"] = ["full", {"window": window}]
    if rng.random() < 0.8:  # by default it frees a window's blocks once in 128 steps
        args["SGLANG_SWA_EVICTION_INTERVAL"] = rng.choice([1, 1, 2, pool["block_size"]])
    if rng.random() < 0.6:
        args["swa_full_tokens_ratio"] = ratio = rng.choice([0.1, 0.25, 0.5, 1.0])
    # It starts with one page more than a window, and most such pools stall at once.
    least = blocks_for(window, pool["block_size"]) + rng.choice([2, 3, 4, 6])
    pool["num_blocks"] = max(
        pool["num_blocks"] * 3 // 2, math.ceil(least * (1 + ratio) / ratio) + 1
    )


PROFILE = FuzzProfile(version(), LACKS, adapt, COUNTERS, KNOWN)
