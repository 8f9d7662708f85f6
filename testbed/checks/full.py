"""`checks: full`: every invariant, after every step. No checker knows which parts are in use."""

from collections.abc import Mapping
from itertools import count
from typing import Any

from testbed.checks.alone import RunAlone
from testbed.checks.chunks import ChunkChecks
from testbed.checks.journal import Journal
from testbed.checks.lifecycle import LifecycleChecks
from testbed.checks.steps import StepChecks
from testbed.checks.tokens import TokenChecks
from testbed.checks.watched_pool import WatchedPool
from testbed.core.plan import Model
from testbed.core.probe import Probe
from testbed.engine.clock import Clock
from testbed.scenario.schema import Scenario


def with_full_checks(
    parts: Mapping[str, Any], scenario: Scenario, model: Model, clock: Clock, probe: Probe
) -> Mapping[str, Any]:
    """Add the observers to `probe`, and return the parts with proxies around those watched."""
    journal = Journal(clock, scenario.replicas.count + scenario.replicas.prefill)
    # torch rounds differently in another batch, and a user's sampler has random numbers of its own.
    predictable = scenario.model.kind != "hf" and not scenario.sampler
    alone = RunAlone(model, scenario.thinking.tokens(model, False)) if predictable else None
    probe.observers += [
        journal,
        StepChecks(scenario),
        LifecycleChecks(scenario, model, clock),
        TokenChecks(alone, scenario.pool.num_blocks * scenario.pool.block_size),
        ChunkChecks(scenario.streaming.interval),
    ]
    replicas = count()

    def pool(*arguments: Any, **options: Any) -> WatchedPool:
        return WatchedPool(parts["pool"](*arguments, **options), next(replicas), journal)

    return {**parts, "pool": pool}
