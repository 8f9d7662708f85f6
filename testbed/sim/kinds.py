"""The kinds of engine, and the features that a scenario can ask of one.

The package `testbed.adapters.KIND` offers its `EngineKind` as `ENGINE`. Importing that package
must not import the engine itself.
"""

from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple

from testbed.core.errors import InputError
from testbed.core.probe import Probe
from testbed.core.scheduler import Scheduler
from testbed.core.step import KVGroup, Speculation
from testbed.scenario.engine_schema import Window
from testbed.scenario.schema import Scenario


class Replica(NamedTuple):
    """All that the scheduler of one replica is built from."""

    scenario: Scenario  # sizes are in blocks by now
    number: int
    prefill_only: bool
    backend: str  # for `HostTables`
    vocab_size: int
    max_model_len: int | None  # the scenario's or the model's, whichever is less
    probe: Probe
    decode_side: Scenario  # as the replicas see it that a prefill replica hands over to


class EngineKind(NamedTuple):
    features: frozenset[str]  # of FEATURES; the others are refused for it
    version: Callable[[], str]  # raises `InputError` if the engine is missing or unknown
    scheduler: Callable[[Replica], Scheduler]  # raises `InputError` for what else it cannot do


def kv_groups(scenario: Scenario) -> tuple[KVGroup, ...]:
    """The groups that have attention, and so tables in a plan."""
    groups = [group for group in scenario.model.kv_groups if group != "mamba"]
    return tuple(KVGroup(group.window if isinstance(group, Window) else 0) for group in groups)


def speculation(scenario: Scenario) -> Speculation | None:
    given = scenario.speculative
    return Speculation(given.draft_tokens, given.by_place()) if given else None


def _of_requests(test: Callable[..., object]) -> Callable[[Scenario], object]:
    return lambda s: any(test(options) for _, options in s.workload.all_options())


def _of_events(key: str) -> Callable[[Scenario], object]:
    return lambda s: any(getattr(event, key) is not None for event in s.events)


# For each feature: the key that asks for it, and whether a scenario does.
FEATURES: dict[str, tuple[str, Callable[[Scenario], object]]] = {
    "engine_args": ("engine.args", lambda s: s.engine.args),
    "steps_in_flight": ("scheduler.steps_in_flight", lambda s: s.scheduler.steps_in_flight > 1),
    "max_model_len": ("scheduler.max_model_len", lambda s: s.scheduler.max_model_len),
    "priority": ("scheduler.policy: priority", lambda s: s.scheduler.policy == "priority"),
    "policies": ("this scheduler.policy", lambda s: s.scheduler.policy not in ("fcfs", "priority")),
    "preemption_plugin": (
        "a plug-in as scheduler.preemption",
        lambda s: s.scheduler.preemption not in ("last_admitted", "lowest_priority"),
    ),
    "eviction": ("pool.eviction", lambda s: s.pool.eviction != "lru"),
    "pool_plugin": ("pool.plugin", lambda s: s.pool.plugin),
    "hash_bits": ("pool.hash_bits", lambda s: s.pool.hash_bits != 64),
    "tiers": ("pool.tiers", lambda s: s.pool.tiers),
    "speculative": ("speculative", lambda s: s.speculative),
    "windows": ("model.kv_groups", lambda s: kv_groups(s) != (KVGroup(),)),
    "mamba": ("mamba in model.kv_groups", lambda s: "mamba" in s.model.kv_groups),
    "prefill": ("replicas.prefill", lambda s: s.replicas.prefill),
    "beams": ("beam_width", _of_requests(lambda options: options.beam_width)),
    "embedding": ("embedding", _of_requests(lambda options: options.embedding)),
    "guided": ("guided", _of_requests(lambda options: options.guided)),
    "nan_logits": ("the event nan_logits", _of_events("nan_logits")),
    "reset_cache": ("the event reset_cache", _of_events("reset_cache")),
}


def features_of(scenario: Scenario) -> Iterator[str]:
    return (name for name, (_, asked) in FEATURES.items() if asked(scenario))


def require_supported(scenario: Scenario, kind: str, features: Collection[str]) -> None:
    if keys := [FEATURES[name][0] for name in features_of(scenario) if name not in features]:
        raise InputError(f"the {kind} engine does not support {', '.join(keys)}")
