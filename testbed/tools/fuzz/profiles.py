"""What the fuzzer knows of each engine."""

from copy import deepcopy
from functools import cache
from importlib import import_module
from random import Random

from testbed.core.fuzzing import FuzzProfile, ScenarioData
from testbed.core.probe import COUNTERS


def _come_back_for_tiers(scenario: ScenarioData, rng: Random) -> None:
    """A load needs a prompt that was stored and evicted, which chance seldom brings about."""
    pool, requests = scenario["pool"], scenario["workload"]["requests"]
    capacity = pool["num_blocks"] * pool["block_size"]
    written = [request for request in requests if "prompt" in request]
    if not (pool.get("tiers") and written and capacity <= 200):
        return
    last_ms = max(request["at_ms"] for request in requests) + 100
    requests.append({"id": "evicts", "at_ms": last_ms, "prompt_len": capacity, "max_tokens": 1})
    for number in range(rng.randint(1, 3)):
        again = deepcopy(rng.choice(written)) | {"id": f"again{number}"}
        again["at_ms"] = last_ms + rng.choice([5, 20, 25, 30])
        if rng.random() < 0.2:
            again["abort_after_ms"] = rng.choice([5, 10, 20])
        requests.append(again)


BUILTIN = FuzzProfile(
    lacks=frozenset({"event.reset_cache"}), adapt=_come_back_for_tiers, counters=COUNTERS
)


@cache
def profile_of(engine: str) -> FuzzProfile:
    if engine == "builtin":
        return BUILTIN
    profile: FuzzProfile = import_module(f"testbed.adapters.{engine}.fuzzing").PROFILE
    return profile
