"""`checks: full`: every invariant, after every step. No checker knows which parts are in use."""

from collections.abc import Callable, Mapping
from functools import partial
from itertools import count
from typing import Any

from testbed.checks.alone import RunAlone
from testbed.checks.cache import CacheChecks
from testbed.checks.chunks import ChunkChecks
from testbed.checks.draws import DrawChecks
from testbed.checks.journal import Journal
from testbed.checks.leftovers import LeftoverChecks
from testbed.checks.lifecycle import LifecycleChecks
from testbed.checks.steps import StepChecks, WatchedBatch
from testbed.checks.tokens import TokenChecks
from testbed.checks.watched_pool import WatchedPool
from testbed.core.errors import InvariantError
from testbed.core.plan import Model
from testbed.core.probe import Probe
from testbed.sampling import Sampler
from testbed.scenario.schema import Scenario
from testbed.sim.clock import Clock

Summary = Mapping[str, Any]
_SAME_IN_SPANS = (
    *("outcomes", "token_digest", "steps", "digest"),
    *("ttft_ms", "e2e_ms", "cached_tokens"),
)


def with_full_checks(
    parts: Mapping[str, Any], scenario: Scenario, model: Model, clock: Clock, probe: Probe
) -> Mapping[str, Any]:
    """Add the observers to `probe`, and return the parts with proxies around those watched."""
    journal = Journal(clock, scenario.replicas.count + scenario.replicas.prefill)
    draws, alone = DrawChecks(), None
    if _predictable(scenario):
        judged = partial(draws.sample, Sampler("cpu"), True)
        alone = RunAlone(model, scenario.thinking.tokens(model, False), judged)
    probe.observers += [
        journal,
        draws,
        StepChecks(scenario),
        LifecycleChecks(scenario, model, clock),
        TokenChecks(alone, scenario.pool.num_blocks * scenario.pool.block_size),
        ChunkChecks(scenario.streaming.interval),
        LeftoverChecks(),
    ]
    replicas = count()

    def pool(*arguments: Any, **options: Any) -> WatchedPool:
        watched = parts["pool"](*arguments, **options)
        return WatchedPool(watched, CacheChecks(scenario.pool), next(replicas), journal)

    def sampler(backend: str) -> Any:
        """Where the built-in one has a compiled loop it stays there, held to the run alone."""
        found = parts["sampler"](backend)
        if found is None and scenario.model.permute_logits:
            found = Sampler(backend)
        return found and partial(draws.sample, found, hasattr(found, "probs"))

    batch = type("Batch", (WatchedBatch, parts["batch"]), {})
    return {**parts, "pool": pool, "sampler": sampler, "batch": batch}


def check_spans(scenario: Scenario, single: Summary, run: Callable[[Scenario], Summary]) -> None:
    """Run again with nobody watching, so that the engine takes every shortcut that it has."""
    if not _predictable(scenario):
        return
    spans = run(scenario.model_copy(update={"checks": "cheap"}))
    for key in _SAME_IN_SPANS:
        if spans[key] != single[key]:
            detail = (
                f"{key} is {single[key]} in single steps, and {spans[key]} with `checks: cheap`"
            )
            raise InvariantError("spans_equal_single_steps", detail)


def _predictable(scenario: Scenario) -> bool:
    """torch rounds differently in another batch, and a user's sampler has its own numbers."""
    return scenario.model.kind != "hf" and not scenario.sampler
