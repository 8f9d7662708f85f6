"""What the fuzzer may ask of vLLM, and which of vLLM's own options it varies."""

from copy import copy
from random import Random
from typing import Any

from testbed.adapters.vllm import rare_paths, traffic, version
from testbed.adapters.vllm.findings import KNOWN
from testbed.core.fuzzing import FuzzProfile, ScenarioData
from testbed.core.pool import blocks_for

LACKS = frozenset(
    {"scheduler.policy=sjf", "pool.eviction", "pool.hash_bits", "pool.plugin"}
    | {"request.beam_width", "request.embedding", "request.guided"}
)
COUNTERS = {
    "mamba_hit": "a row resumed from a cached Mamba state",
    "mamba_copy_on_write": "a hit ended inside a block, which was copied",
    "deferred_free": "blocks were freed only after a step in flight had ended",
    "step_waits_for_transfer": "a step waited for a store to end, or for a synchronous load",
    "stale_output": "a request was preempted while its output was in flight",
}


def adapt(scenario: ScenarioData, rng: Random) -> None:
    limits, pool = scenario.setdefault("scheduler", {}), scenario["pool"]
    limits.pop("preemption", None)
    if limits.get("policy") == "priority":
        limits["preemption"] = "lowest_priority"
    del pool.get("tiers", [])[1:]
    for request in traffic.requests_of(scenario):
        # vLLM trusts the sampler to hold a stop token back, which these can get past.
        if scenario["model"].get("kind") == "lengths" or "max_thinking_tokens" in request:
            request.get("sampling", {}).pop("min_tokens", None)
    args: dict[str, Any] = {}
    long_prompts = _shape_traffic(scenario, rng, args)
    _choose_groups(scenario, rng, args)
    _choose_drafter(scenario, rng, args)
    _choose_connector_options(scenario, rng, args)
    if long_prompts:
        pool["num_blocks"] = _least_pool(scenario, traffic.longest(scenario)) + rng.randint(0, 2)
    # With a stream of their own, these change nothing in the seeds that they pass over.
    rare = Random(copy(rng).getrandbits(64))
    _choose_rare_settings(scenario, rare, args)
    _aim_at_rare_paths(scenario, rare, args)
    _choose_scheduler_options(scenario, rng, args)
    least = _least_pool(scenario, limits.get("max_model_len", 2))
    pool["num_blocks"] = max(pool["num_blocks"], least)
    if args:
        scenario.setdefault("engine", {})["args"] = args


def _shape_traffic(scenario: ScenarioData, rng: Random, args: dict[str, Any]) -> bool:
    """Returns whether long prompts overlap, which needs a pool that just holds one of them."""
    model, pool = scenario["model"], scenario["pool"]
    has_tier, has_kv = "tiers" in pool, model.get("kind") != "lengths"
    explicit = "streams" not in scenario["workload"]
    # vLLM treats a prompt that is under way with special care when it preempts and when it loads.
    share = 0.35 if "preemption" in scenario["scheduler"] or has_tier else 0.05
    long_prompts, alone = explicit and rng.random() < share, explicit and "replicas" not in scenario
    if long_prompts and has_tier and rng.random() < 0.5:
        traffic.arrive_together(scenario, rng)
    elif long_prompts:
        args["long_prefill_token_threshold"] = traffic.overlap_long_prompts(scenario, rng)
    elif alone and "preemption" in scenario["scheduler"] and rng.random() < 0.3:
        traffic.overtake_decodes(scenario, rng)
    elif alone and has_kv and rng.random() < 0.1:
        traffic.revisit_one_prefix(scenario, rng)
    elif rng.random() < 0.95:
        traffic.shorten(scenario)
    if has_tier and (long_prompts or rng.random() < 0.5):
        traffic.warm_the_tier(scenario, rng)
        if has_kv and rng.random() < 0.4:
            window = {"window": rng.randint(2, 2 * pool["block_size"] + 1)}
            model.setdefault("kv_groups", ["full", window])
    loads = has_tier or "prefill" in scenario.get("replicas", {})
    if loads and not long_prompts and rng.random() < 0.15:
        traffic.abort_after_loads(scenario, rng)
    return long_prompts


def _drafts(scenario: ScenarioData) -> int:
    return int(scenario.get("speculative", {}).get("draft_tokens", 0))


def _choose_groups(scenario: ScenarioData, rng: Random, args: dict[str, Any]) -> None:
    model, pool = scenario["model"], scenario["pool"]
    given, block_size = model.get("kv_groups", ["full"]), pool["block_size"]
    groups = [group for place, group in enumerate(given) if group not in given[:place]]
    # vLLM's Mamba blocks hold hundreds of tokens, so drafts in flight never pass a whole one.
    fits = block_size >= 2 * (_drafts(scenario) + 1) and "prefill" not in scenario.get(
        "replicas", {}
    )
    if fits and "full" in groups and rng.random() < 0.25:
        groups.append("mamba")
        pool["num_blocks"] += rng.randint(1, 3) * (2 + _drafts(scenario))
        units = [unit for unit in range(1, block_size) if block_size % unit == 0]
        if len(groups) == 2 and pool.get("prefix_cache", True) and rng.random() < 0.6:
            args["prefix_match_unit"] = rng.choice(units)
            if rng.random() < 0.4:
                args["enable_mamba_shared_prefix_checkpoint"] = True
    if groups != ["full"]:
        model["kv_groups"] = groups
        if pool.get("prefix_cache", True) and rng.random() < 0.6:
            args["prefix_cache_retention_interval"] = rng.choice([None, None, 2 * block_size])


def _choose_drafter(scenario: ScenarioData, rng: Random, args: dict[str, Any]) -> None:
    if not (drafts := _drafts(scenario)):
        return
    options: dict[str, Any] = {}
    limits = scenario["scheduler"]
    if rng.random() < 0.4:
        options["method"] = rng.choice(["eagle", "eagle", "draft_model"])
    if "max_num_batched_tokens" in limits:  # vLLM wants room for one row and its drafts
        limits["max_num_batched_tokens"] = max(limits["max_num_batched_tokens"], drafts + 2)
    if rng.random() < 0.1:
        options["num_speculative_tokens_per_batch_size"] = [[1, 1, drafts], [2, 64, drafts - 1]]
    if options:
        args["speculative_config"] = options


def _choose_connector_options(scenario: ScenarioData, rng: Random, args: dict[str, Any]) -> None:
    tiers, prefill = scenario["pool"].get("tiers"), scenario.get("replicas", {}).get("prefill")
    if not (tiers or prefill):
        return
    config: dict[str, Any] = {}
    if rng.random() < 0.3:
        config["kv_load_failure_policy"] = "fail" if tiers else "recompute"
    if tiers:
        choices: dict[str, list[Any]] = {
            "offload_prompt_only": [False],
            "blocks_per_chunk": [2],
            "eviction_policy": ["arc"],
        }
        events = scenario.get("events", ())
        if "failure_rate" not in tiers[0] and not any("fail_transfer" in each for each in events):
            choices["sync_load_budget_bytes"] = [2**30]
        if extra := _some(choices, rng, 0.2):
            config["kv_connector_extra_config"] = extra
    if config:
        args["kv_transfer_config"] = config
    limits = {"max_num_inflight_kv_loads": [1, 2], "max_async_kv_loads_per_step": [1]}
    args |= _some(limits, rng, 0.15)


def _choose_rare_settings(scenario: ScenarioData, rng: Random, args: dict[str, Any]) -> None:
    size, groups = scenario["pool"]["block_size"], scenario["model"].get("kv_groups", ())
    offloading = args.get("kv_transfer_config", {}).get("kv_connector_extra_config", {})
    if "sync_load_budget_bytes" in offloading and rng.random() < 0.4:
        # A token takes 4 bytes in each group, so this is used up by a few blocks.
        offloading["sync_load_budget_bytes"] = 4 * size * rng.randint(1, 6)
    interval = args.get("prefix_cache_retention_interval")
    if interval and "blocks_per_chunk" not in offloading and rng.random() < 0.1:
        args["prefix_cache_retention_interval"] = size
    windows = [group for group in groups if isinstance(group, dict)]
    if windows and "tiers" in scenario["pool"] and rng.random() < 0.03:
        windows[0]["window"] = 1  # a load then has no block for it


def _aim_at_rare_paths(scenario: ScenarioData, rng: Random, args: dict[str, Any]) -> None:
    if "streams" in scenario["workload"]:
        return
    pool, groups = scenario["pool"], scenario["model"].get("kv_groups", ())
    has_tier, replicas = "tiers" in pool, scenario.get("replicas", {})
    states = "mamba" in groups and pool.get("prefix_cache", True) and not replicas
    drafter = args.get("speculative_config", {}).get("method")
    by_priority = "preemption" in scenario["scheduler"]
    if states and _drafts(scenario) and len(groups) == 2 and rng.random() < 0.4:
        rare_paths.pad_past_a_block(scenario, rng, args)
    elif states and has_tier and "prefix_match_unit" in args and rng.random() < 0.4:
        rare_paths.branch_during_a_load(scenario, rng)
    elif states and has_tier and rng.random() < 0.1:
        rare_paths.branch_during_a_store(scenario, rng)
    elif states and rng.random() < 0.03:
        num_blocks = _least_pool(scenario, 2 * pool["block_size"]) + rng.randint(0, 1)
        rare_paths.outnumber_the_blocks(scenario, rng, num_blocks)
    elif has_tier and "prefill" in replicas and rng.random() < 0.1:
        rare_paths.repeat_during_a_store(scenario, rng, args)
    elif drafter == "draft_model" and rng.random() < 0.1:
        rare_paths.outgrow_the_step(scenario, rng)
    elif has_tier and by_priority and not replicas and rng.random() < (0.4 if states else 0.1):
        rare_paths.overtake_a_load(scenario, rng, args)
        pool["num_blocks"] = _least_pool(scenario, traffic.longest(scenario)) + rng.randint(1, 5)


def _choose_scheduler_options(scenario: ScenarioData, rng: Random, args: dict[str, Any]) -> None:
    limits, pool = scenario["scheduler"], scenario["pool"]
    block_size, budget = pool["block_size"], limits.get("max_num_batched_tokens", 2048)
    capacity = pool["num_blocks"] * block_size
    if "long_prefill_token_threshold" not in args and rng.random() < 0.25:
        threshold = rng.choice([2, 3, block_size, 2 * block_size])
        args["long_prefill_token_threshold"] = min(threshold, limits.get("max_model_len", capacity))
        args |= _some({"long_prefill_token_threshold_adaptive": [True]}, rng, 0.2)
    choices: dict[str, list[Any]] = {
        "scheduler_reserve_full_isl": [False],
        "watermark": [0.1, 0.3],
        "prefill_schedule_interval": [2, 3],
        "max_num_active_seqs": [max(min(limits["max_num_seqs"], budget) // 2, 1)],
        "max_num_scheduled_tokens": [max(budget - 1, 1)],
    }
    if budget >= capacity and "kv_groups" not in scenario["model"]:
        choices["enable_chunked_prefill"] = [False]
    args |= _some(choices, rng, 0.07)
    if budget < limits.get("max_model_len", 0):  # vLLM would refuse to start
        args.pop("enable_chunked_prefill", None)
    if rng.random() < 0.07:
        args |= {"cache_aware_admission_window": 4}
        args |= _some({"cache_aware_admission_threshold": [0]}, rng, 0.7)


def _some(choices: dict[str, list[Any]], rng: Random, share: float) -> dict[str, Any]:
    return {key: rng.choice(values) for key, values in choices.items() if rng.random() < share}


def _least_pool(scenario: ScenarioData, longest: int) -> int:
    """vLLM starts only if one request of `max_model_len` fits."""
    limits, size = scenario["scheduler"], scenario["pool"]["block_size"]
    in_flight = limits.get("steps_in_flight", 1) * limits.get("max_num_batched_tokens", 2048)
    needed = 0
    for group in scenario["model"].get("kv_groups", ["full"]):
        if group == "full":
            needed += blocks_for(longest, size)
        elif group == "mamba":
            needed += 2 + _drafts(scenario)
        else:
            needed += blocks_for(min(group["window"] - 1 + in_flight, longest), size) + 1
    return needed


PROFILE = FuzzProfile(version(), LACKS, adapt, COUNTERS, KNOWN)
