"""Reshapes the requests of a generated scenario, so that they reach more of vLLM in less time."""

from random import Random
from typing import Any

from testbed.core.fuzzing import ScenarioData, prompt_len

_WARM_MS = 500
_OUTPUT_TOKENS, _PREFILL_STEPS = 14, 6  # of a short scenario


def requests_of(scenario: ScenarioData) -> list[dict[str, Any]]:
    return scenario["workload"].get("requests", [])


def longest(scenario: ScenarioData) -> int:
    return max(prompt_len(each) + each["max_tokens"] for each in requests_of(scenario))


def overlap_long_prompts(scenario: ScenarioData, rng: Random) -> int:
    """Shorter, more urgent prompts arrive while a long one is under way. Returns a chunk's size."""
    limits, size = scenario["scheduler"], scenario["pool"]["block_size"]
    chunk = rng.choice([2, 3, 4]) * size
    _keep_requests(scenario, 3)
    for place, request in enumerate(requests_of(scenario)):
        request.pop("prompt", None)
        request["prompt_len"] = rng.randint(
            *((size, 3 * chunk) if place else (3 * chunk, 6 * chunk))
        )
        request["at_ms"] = rng.choice([0, 10, 20]) if place else 0
        request |= {"max_tokens": rng.randint(1, 3), "priority": -place}
    limits["max_num_batched_tokens"] = rng.choice([1, 2, 2, 2]) * chunk
    limits["max_num_seqs"] = max(limits["max_num_seqs"], 2)
    limits.pop("max_model_len", None)
    return chunk


def overtake_decodes(scenario: ScenarioData, rng: Random) -> None:
    """Ever more urgent requests fill the pool, and all need a block at about the same step."""
    limits, pool, count = scenario["scheduler"], scenario["pool"], rng.randint(3, 5)
    scenario["workload"]["requests"] = [
        {
            "id": name,
            "at_ms": 10 * min(place, 1),
            "prompt_len": max(pool["block_size"] - rng.randint(0, 2), 1),
            "max_tokens": rng.randint(3, 4) + 3 * (place == 0),
            "priority": -place,
        }
        for place, name in enumerate("abcde"[:count])
    ]
    lift_limits(scenario)
    limits["max_num_seqs"] = count
    groups = len(scenario["model"].get("kv_groups", ["full"]))
    pool["num_blocks"] = groups * (count + rng.randint(1, count))


def arrive_together(scenario: ScenarioData, rng: Random) -> None:
    """Prompts of several blocks, so that loads of their beginnings compete for room."""
    size = scenario["pool"]["block_size"]
    scenario["workload"]["requests"] = [
        {"id": name, "at_ms": 0, "prompt_len": rng.randint(least, 2 * least), "max_tokens": 1}
        for name, least in [("a", 5 * size), ("b", size + 1)]
    ]
    lift_limits(scenario)
    scenario["scheduler"]["max_num_batched_tokens"] = rng.choice([2, 3, 10]) * size


def lift_limits(scenario: ScenarioData) -> None:
    """For new requests, at which neither the events nor the limits were aimed."""
    scenario.pop("events", None)
    for key in ("max_num_batched_tokens", "max_model_len"):
        scenario["scheduler"].pop(key, None)


def shorten(scenario: ScenarioData) -> None:
    """Many short scenarios find more in a second than a few long ones."""
    limits, requests = scenario["scheduler"], requests_of(scenario)
    _keep_requests(scenario, 3 if "replicas" in scenario else 5)
    while sum(each["max_tokens"] * each.get("n", 1) for each in requests) > _OUTPUT_TOKENS:
        request = max(requests, key=lambda each: each["max_tokens"])
        if request["max_tokens"] == 1:
            break
        request["max_tokens"] = request["max_tokens"] * 2 // 3
    if "max_num_batched_tokens" in limits:
        least = sum(map(prompt_len, requests)) // _PREFILL_STEPS
        limits["max_num_batched_tokens"] = max(limits["max_num_batched_tokens"], least)


def warm_the_tier(scenario: ScenarioData, rng: Random) -> None:
    """First serve the beginnings of some prompts and reset the cache, so that their loads meet."""
    requests, events = requests_of(scenario), scenario.setdefault("events", [])
    _keep_requests(scenario, 4)
    if rng.random() < 0.8:
        scenario["pool"]["tiers"][0]["num_blocks"] = 200
    faster = rng.choice([1, 10, 100])
    for each in (*requests, *events):
        each["at_ms"] = each["at_ms"] // faster + _WARM_MS
    events.append({"at_ms": _WARM_MS - 1, "reset_cache": "idle"})
    for number, request in enumerate(requests[:3]):
        if length := request.pop("prompt_len", None):
            request["prompt"] = rng.choices(range(scenario["model"]["vocab_size"]), k=length)
        length = len(request["prompt"])
        start = request["prompt"][: rng.randint(length // 2 + 1, length * 5 // 4 + 1)]
        requests.append({"id": f"warm{number}", "at_ms": 0, "prompt": start, "max_tokens": 1})


def revisit_one_prefix(scenario: ScenarioData, rng: Random) -> None:
    """Prompts leave one stem at different places, so that windows are cached with gaps between."""
    size, tokens = scenario["pool"]["block_size"], range(scenario["model"]["vocab_size"])
    stem = rng.choices(tokens, k=8 * size)
    scenario["workload"]["requests"] = [
        {
            "id": name,
            "at_ms": 30 * place + rng.choice([0, 0, 30]),
            "prompt": stem[: rng.randint(size, len(stem))] + rng.choices(tokens, k=place % 2),
            "max_tokens": 1,
        }
        for place, name in enumerate("abcdef")
    ]
    lift_limits(scenario)
    scenario["pool"]["num_blocks"] = rng.randint(20, 50)
    near, far = ({"window": rng.randint(n * size + 1, (n + 1) * size + 1)} for n in (1, 2))
    groups = [["full", near], ["full", far], [near, "full", far], [near, "full", far], ["full"]]
    scenario["model"]["kv_groups"] = rng.choice(groups)


def abort_after_loads(scenario: ScenarioData, rng: Random) -> None:
    """With room for one request, the others wait after their loads, and are aborted there."""
    scenario["scheduler"]["max_num_seqs"] = rng.choice([1, 2])
    for request in requests_of(scenario)[1:4]:
        request["abort_after_ms"] = rng.randrange(10, 80, 5)


def _keep_requests(scenario: ScenarioData, count: int) -> None:
    requests, events = requests_of(scenario), scenario.get("events", [])
    dropped = {request["id"] for request in requests[count:]}
    del requests[count:]
    events[:] = [
        event
        for event in events
        if dropped.isdisjoint(str(v).partition("_")[0] for v in event.values())
    ]
