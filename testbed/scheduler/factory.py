"""Builds our scheduler for one replica, from the scenario and a table of its parts."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from testbed import __version__
from testbed.core.errors import InputError
from testbed.core.plugins import load_plugin, policy_factory
from testbed.core.scheduler import Scheduler
from testbed.core.step import KVGroup
from testbed.kv.connector import KVConnector
from testbed.kv.groups import KVGroups, blocks_needed, most_blocks
from testbed.scenario.fields import name_and_args
from testbed.scenario.schema import Scenario
from testbed.scheduler.batch import RunningBatch
from testbed.scheduler.drafts import Drafts
from testbed.scheduler.forks import Beams, Forking, Samples
from testbed.scheduler.lifecycle import Lifecycle
from testbed.scheduler.loads import Loads
from testbed.scheduler.policies import PREEMPTION_POLICIES, QUEUE_POLICIES
from testbed.scheduler.queue import WaitingQueue
from testbed.scheduler.rows import ENDLESS
from testbed.scheduler.scheduler import BuiltinScheduler, Config
from testbed.scheduler.windows import Windows
from testbed.sim.kinds import FEATURES, EngineKind, Replica, kv_groups, speculation

Parts = Mapping[str, Any]

SCHEDULER_PARTS: Parts = {
    "queue": WaitingQueue,
    "connector": KVConnector,
    "lifecycle": Lifecycle,
    "loads": Loads,
    "samples": Samples,
    "beams": Beams,
    "drafts": Drafts,
    "windows": Windows,
    "scheduler": BuiltinScheduler,
}
BUILTIN_FEATURES = frozenset(FEATURES) - {"engine_args", "mamba", "reset_cache"}


def builtin_engine(parts: Parts) -> EngineKind:
    """`parts` has `pool` and `tier` too, which make the pools."""
    return EngineKind(BUILTIN_FEATURES, lambda: __version__, partial(_scheduler, parts))


def _scheduler(parts: Parts, replica: Replica) -> Scheduler:
    scenario, sizes, limits = replica.scenario, replica.scenario.pool, replica.scenario.scheduler
    config = Config(
        limits.max_num_seqs,
        limits.max_num_batched_tokens,
        limits.steps_in_flight,
        takes_victims_tokens=scenario.version == 1,
        max_model_len=replica.max_model_len or ENDLESS,
    )
    pool = _pool(parts, replica, config)
    tiers, groups = {}, len(kv_groups(scenario))
    for tier in sizes.tiers:
        if not (blocks := (tier.num_blocks or 0) // groups):
            raise InputError(f"the tier {tier.name!r} needs a block for each of model.kv_groups")
        tiers[tier.name] = parts["tier"](blocks, sizes.block_size, hash_bits=sizes.hash_bits)
    policy = policy_factory(*name_and_args(limits.policy), QUEUE_POLICIES, "key", "rank")
    victims = policy_factory(*name_and_args(limits.preemption), PREEMPTION_POLICIES, "victim")
    batch = RunningBatch(
        pool, config.num_slots(), not replica.prefill_only, overlaps=config.steps_in_flight > 1
    )
    connector = parts["connector"](pool, tiers, replica.probe)
    queue = parts["queue"](policy(), pool)
    lifecycle = parts["lifecycle"](replica.number, batch, queue, connector, replica.probe)
    loads = parts["loads"](lifecycle, _fits(replica.decode_side))
    forking = Forking(lifecycle, parts["samples"](lifecycle), parts["beams"](lifecycle))
    drafts = windows = None
    if proposer := speculation(scenario):
        bounds = config.max_num_batched_tokens, config.max_model_len, config.steps_in_flight
        drafts = parts["drafts"](proposer, batch, *bounds)
    if batch.groups:
        windows = parts["windows"](batch, config.steps_in_flight)
    return parts["scheduler"](config, lifecycle, victims(), loads, forking, drafts, windows)


def _tokens_in_flight(scenario: Scenario) -> int:
    return scenario.scheduler.max_num_batched_tokens * scenario.scheduler.steps_in_flight


def _fits(side: Scenario) -> Callable[[int], bool]:
    """Whether a sequence of so many tokens fits a pool. With windows that depends on its steps."""
    sizes = side.pool
    most = most_blocks(kv_groups(side), sizes.block_size, _tokens_in_flight(side))
    return lambda tokens: blocks_needed(tokens, sizes.block_size, most) <= sizes.num_blocks


def _pool(parts: Parts, replica: Replica, config: Config) -> Any:
    scenario, sizes = replica.scenario, replica.scenario.pool
    eviction: Any = sizes.eviction
    if eviction not in ("lru", "lfu"):
        name, args = name_and_args(eviction)
        eviction = partial(load_plugin(name), **args) if args else load_plugin(name)
    pool = parts["pool"](
        sizes.num_blocks,
        sizes.block_size,
        replica.backend,
        sizes.prefix_cache,
        eviction,
        hash_bits=sizes.hash_bits,
    )
    if sizes.plugin and scenario.speculative:
        pool.require("speculative", "truncate")
    if (groups := kv_groups(scenario)) == (KVGroup(),):
        return pool
    if sizes.plugin:
        pool.require("model.kv_groups", "lookup", "lookup_window", "match_window", "slide")
    return KVGroups(pool, groups, config.num_slots(), _tokens_in_flight(scenario))
