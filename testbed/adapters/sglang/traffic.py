"""Requests that lead SGLang into states which the fuzzer's own traffic seldom reaches."""

import math
from random import Random
from typing import Any

from testbed.core.fuzzing import ScenarioData, prompt_len
from testbed.core.pool import blocks_for

_PREFILL_STEPS, _DECODE_STEPS = 10, 14  # about the most in a shortened scenario
_LEAST_LOAD = 10  # tokens; HiCache computes fewer again


def shape_traffic(scenario: ScenarioData, rng: Random, args: dict[str, Any]) -> None:
    tiers, window = "tiers" in scenario["pool"], "kv_groups" in scenario["model"]
    _aim_at_admission(scenario, rng)
    if rng.random() < (0.7 if tiers else 0.3 if window else 0):
        _evict_and_come_back(scenario, rng, args)
    elif "disable_priority_preemption" in args and not window and rng.random() < 0.1:
        _preempt_for_a_long_prompt(scenario, rng)
    elif "prefill_decode_interval" in args and rng.random() < 0.3:
        _pause_while_a_chunk_waits(scenario, rng)
    if rng.random() < 0.95:
        _shorten(scenario)


def _shorten(scenario: ScenarioData) -> None:
    """SGLang's steps are slow, and a long queue that drains through a narrow batch shows little."""
    limits, requests = scenario["scheduler"], scenario["workload"]["requests"]
    at_once = limits.get("max_num_seqs", len(requests))
    if "max_num_batched_tokens" in limits:
        least = sum(map(prompt_len, requests)) // _PREFILL_STEPS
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
        at_ms = max(requests, key=prompt_len)["at_ms"] + rng.choice([5, 15, 25])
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


def _replace_requests(scenario: ScenarioData, requests: list[dict[str, Any]]) -> None:
    scenario["workload"] = {"requests": requests}
    scenario["scheduler"].pop("max_model_len", None)
    scenario.pop("events", None)


def _preempt_for_a_long_prompt(scenario: ScenarioData, rng: Random) -> None:
    """It about fills what is left, so admission may refuse it after all."""
    size, blocks = scenario["pool"]["block_size"], rng.randint(12, 16)
    scenario["pool"]["num_blocks"] = blocks
    scenario["scheduler"] |= {"max_num_seqs": 2, "max_num_batched_tokens": blocks * size}
    requests = [
        {"id": name, "at_ms": 0, "prompt_len": size, "max_tokens": 4, "priority": rng.randint(0, 1)}
        for name in "ab"
    ]
    length = rng.randint((blocks - 6) * size, (blocks - 2) * size)
    urgent = {"id": "urgent", "at_ms": 15, "prompt_len": length, "max_tokens": 1, "priority": -1}
    _replace_requests(scenario, [*requests, urgent])


def _pause_while_a_chunk_waits(scenario: ScenarioData, rng: Random) -> None:
    """Decodes run between its chunks, so the chunked request is then in no batch."""
    size = scenario["pool"]["block_size"]
    chunk = blocks_for(4, size) * size
    scenario["pool"]["num_blocks"] += 6 * chunk // size
    scenario["scheduler"] |= {"max_num_seqs": 2, "max_num_batched_tokens": chunk}
    decodes = {"id": "decodes", "at_ms": 0, "prompt_len": 1, "max_tokens": 7}
    chunked = {"id": "chunked", "at_ms": 5, "prompt_len": 3 * chunk, "max_tokens": 2}
    at_ms = rng.randrange(25, 75, 10)
    if rng.random() < 0.3:
        chunked["abort_after_ms"] = at_ms - rng.choice([0, 5, 10])
    _replace_requests(scenario, [decodes, chunked])
    scenario["events"] = [{"at_ms": at_ms, "reset_cache": "preempt"}]
