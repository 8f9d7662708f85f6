"""Requests for the paths of vLLM that random ones hardly ever take.

Each function replaces the requests of a scenario that has the features it needs, and leaves
most other settings as they were drawn.
"""

from random import Random
from typing import Any

from testbed.adapters.vllm.traffic import lift_limits
from testbed.core.fuzzing import ScenarioData


def outgrow_the_step(scenario: ScenarioData, rng: Random) -> None:
    """Short prompts fit in one step, and their drafts and the drafter's slots then do not."""
    prompts = [_tokens(scenario, rng, 1) for _ in range(3)]
    _set_requests(scenario, prompts, [0, 0, rng.choice([0, 10])], rng.randint(3, 5))
    limits, drafts = scenario["scheduler"], scenario["speculative"]["draft_tokens"]
    limits["max_num_batched_tokens"] = drafts + rng.randint(3, 4)
    limits["max_num_seqs"] = max(limits["max_num_seqs"], 2)


def repeat_during_a_store(scenario: ScenarioData, rng: Random, args: dict[str, Any]) -> None:
    """The tier defers the lookup of a prompt that waits in the queue of limited loads."""
    prompt = _tokens(scenario, rng, rng.randint(1, 2) * scenario["pool"]["block_size"])
    _set_requests(scenario, [prompt] * 4, [0, 0, 0, rng.choice([0, 30])], 2)
    scenario["pool"]["tiers"][0]["latency_ms"] = rng.choice([40, 200])
    args[rng.choice(["max_num_inflight_kv_loads", "max_async_kv_loads_per_step"])] = 1


def pad_past_a_block(scenario: ScenarioData, rng: Random, args: dict[str, Any]) -> None:
    """A hit leaves one token, so near the end of a Mamba block that its padding would cross it."""
    room = rng.randrange(scenario["speculative"]["draft_tokens"])
    prompt = _tokens(scenario, rng, rng.randint(1, 2) * scenario["pool"]["block_size"] - room)
    _set_requests(scenario, [prompt] * 3, [0, rng.choice([20, 50]), 100], rng.randint(1, 3))
    args["prefix_match_unit"] = 1


def branch_during_a_load(scenario: ScenarioData, rng: Random) -> None:
    """Prompts leave one that is being loaded, where the tier has its KV and no Mamba state."""
    size = scenario["pool"]["block_size"]
    stem = _tokens(scenario, rng, rng.randint(3 * size, 4 * size))
    branches = [stem[: rng.randint(size, 3 * size)] + _tokens(scenario, rng, 2) for _ in range(2)]
    times = [0, 500, 500, rng.choice([500, 510, 600])]
    _set_requests(scenario, [stem, stem, *branches], times, 1)
    scenario["events"] = [{"at_ms": 499, "reset_cache": "idle"}]
    scenario["pool"]["tiers"][0]["num_blocks"] = 200
    scenario["pool"]["num_blocks"] = rng.randint(10, 30)


def branch_during_a_store(scenario: ScenarioData, rng: Random) -> None:
    """The tier has yet to receive a prompt's KV, and has a Mamba state only for its beginning."""
    size = scenario["pool"]["block_size"]
    stem = _tokens(scenario, rng, 4 * size + 1)
    branch = stem[: rng.randint(2 * size, 3 * size)] + _tokens(scenario, rng, 2)
    _set_requests(scenario, [stem[: size + 1], stem, branch], [0, 500, 600], 1)
    scenario["events"] = [{"at_ms": 599, "reset_cache": "idle"}]
    scenario["pool"]["tiers"][0] |= {"num_blocks": 200, "latency_ms": 200}
    scenario["pool"]["num_blocks"] = rng.randint(10, 30)


def overtake_a_load(scenario: ScenarioData, rng: Random, args: dict[str, Any]) -> None:
    """A more urgent prompt loads a little while another loads much, and so is ready first."""
    size = scenario["pool"]["block_size"]
    first, urgent = (_tokens(scenario, rng, rng.randint(n * size, 5 * size)) for n in (4, 2))
    _set_requests(scenario, [first, urgent[: size + 1], first, urgent], [0, 0, 2000, 2001], 1)
    scenario["workload"]["requests"][-1]["priority"] = -1
    scenario["events"] = [{"at_ms": 1999, "reset_cache": "idle"}]
    scenario["pool"]["tiers"][0] |= {"num_blocks": 200, "gb_per_s": 0.5}
    if rng.random() < 0.3:
        args["scheduler_reserve_full_isl"] = False


def outnumber_the_blocks(scenario: ScenarioData, rng: Random, num_blocks: int) -> None:
    """vLLM remembers the last Mamba state of each request, up to as many as the pool has blocks."""
    length = scenario["pool"]["block_size"] + 1
    prompts = [_tokens(scenario, rng, length) for _ in range(num_blocks + 3)]
    _set_requests(scenario, prompts, [0] * len(prompts), 1)
    scenario["pool"]["num_blocks"] = num_blocks


def _tokens(scenario: ScenarioData, rng: Random, count: int) -> list[int]:
    return rng.choices(range(scenario["model"]["vocab_size"]), k=count)


def _set_requests(
    scenario: ScenarioData, prompts: list[list[int]], times: list[int], max_tokens: int
) -> None:
    scenario["workload"]["requests"] = [
        {"id": f"r{place}", "at_ms": at_ms, "prompt": list(prompt), "max_tokens": max_tokens}
        for place, (prompt, at_ms) in enumerate(zip(prompts, times, strict=True))
    ]
    lift_limits(scenario)
