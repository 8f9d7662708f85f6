"""Assembles a system from a scenario and one table of parts.

A plug-in or a planted fault replaces an entry of the table, and nothing else knows of it.
"""

from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import Any

from testbed import backends
from testbed.checks.idle import IdleAudit
from testbed.core.errors import InputError
from testbed.core.plan import Model, Sequences
from testbed.core.plugins import load_plugin
from testbed.core.probe import Probe
from testbed.core.records import Recorder
from testbed.engine.engine import Engine
from testbed.engine.forks import Beams, Samples
from testbed.engine.policies import PREEMPTION_POLICIES, QUEUE_POLICIES
from testbed.engine.queue import WaitingQueue
from testbed.engine.scheduler import Scheduler
from testbed.engine.step_log import StepLog
from testbed.models import load_model
from testbed.pool import create_pool
from testbed.runners import plug_in_sampler
from testbed.runners.legacy import make_runner
from testbed.runners.staging import StagedBatch
from testbed.scenario.fields import to_ns
from testbed.scenario.schema import Scenario
from testbed.serving.client import Event
from testbed.serving.cluster import Cluster
from testbed.serving.dispatch import Dispatcher
from testbed.serving.front_end import Delays, FrontEnd
from testbed.serving.handoff import Handoff, Link
from testbed.serving.outputs import Outputs
from testbed.serving.results import Results
from testbed.serving.routers import ROUTERS
from testbed.serving.settings import SettingsCache
from testbed.serving.stops import Stops
from testbed.serving.streamer import Streamer
from testbed.serving.system import System
from testbed.sim.clock import Clock
from testbed.sim.cost import Cost, make_cost
from testbed.sim.kinds import FEATURES, require_supported

NOT_YET = {"steps_in_flight", "max_model_len", "speculative", "windows", "mamba", "tiers", "guided"}
NOT_YET |= {"reset_cache", "engine_args", "other_engine"}

Parts = Mapping[str, Any]

PARTS: Parts = {
    "pool": create_pool,
    "sampler": lambda backend: None,  # None: the built-in one, inside the compiled loop
    "batch": StagedBatch,
    "runner": make_runner,
    "scheduler": Scheduler,
    "samples": Samples,
    "beams": Beams,
    "engine": Engine,
    "handoff": Handoff,
    "cluster": Cluster,
    "dispatcher": Dispatcher,
    "stops": Stops,
    "streamer": Streamer,
    "outputs": Outputs,
    "results": Results,
    "front_end": FrontEnd,
}


def build(
    scenario: Scenario,
    recorder: Recorder,
    backend: str = "cpu",
    parts: Parts = PARTS,
    *,
    reacts: bool = False,
) -> System:
    """`reacts` says that the end of a request can bring another."""
    require_supported(scenario, "builtin", frozenset(FEATURES) - NOT_YET)
    if scenario.model.kind == "lengths" and backend == "auto":
        backend = "cpu"
    return _Assembly(scenario, recorder, backends.resolve(backend), parts, reacts).system()


class _Assembly:
    def __init__(
        self, scenario: Scenario, recorder: Recorder, backend: str, parts: Parts, reacts: bool
    ) -> None:
        self.ends_reach_others = reacts and scenario.replicas.count + scenario.replicas.prefill > 1
        self.scenario, self.recorder, self.backend = scenario, recorder, backend
        self.parts = _with_faults(_with_plugins(parts, scenario), scenario.faults)
        settings = scenario.model.model_dump(exclude={"permute_logits", "kv_groups"})
        self.model: Model = load_model(settings.pop("kind"), **settings)
        self.has_tokenizer = scenario.model.kind == "hf" and self.model.has_text
        self.clock = Clock()
        self.probe = Probe()
        self.probe.audits.append(IdleAudit())
        self.full = scenario.checks == "full"
        if self.full:
            from testbed.checks.full import with_full_checks

            self.parts = with_full_checks(self.parts, scenario, self.model, self.clock, self.probe)

    def system(self) -> System:
        scenario, parts, replicas = self.scenario, self.parts, self.scenario.replicas
        cost = make_cost(scenario)
        engines = [self.engine(index, cost) for index in range(replicas.count + replicas.prefill)]
        outputs = self.outputs()
        router = _policy_class(replicas.router, ROUTERS, "route")
        handoff = parts["handoff"](self.clock, self.probe, self.link())
        cluster = parts["cluster"](engines, router, handoff, outputs)
        events = [Event(to_ns(event.at_ms), *event.action()) for event in scenario.events]
        watch_all = bool(
            outputs.streamer.listened_to
            or scenario.dispatch.workers
            or any(event.action == "raise_in_worker" for event in events)
        )
        given = scenario.delays
        front_end = parts["front_end"](
            cluster,
            parts["results"](outputs, self.recorder),
            SettingsCache(self.model, watch_all, always_text=self.has_tokenizer),
            Delays(*(to_ns(getattr(given, name.replace("_ns", "_ms"))) for name in Delays._fields)),
        )
        return System(self.backend, self.model, front_end, events)

    def engine(self, replica: int, cost: Cost) -> Engine:
        scenario, parts = self.scenario, self.parts
        sizes, limits = scenario.pool, scenario.scheduler
        eviction = load_plugin(sizes.eviction) if ":" in sizes.eviction else sizes.eviction
        # The lengths model has no KV, so a device would have nothing to do.
        backend = "cpu" if scenario.model.kind == "lengths" else self.backend
        pool = parts["pool"](
            sizes.num_blocks,
            sizes.block_size,
            backend,
            sizes.prefix_cache,
            eviction,
            hash_bits=sizes.hash_bits,
        )
        # Every running sequence takes a token of each step.
        sequences = Sequences(min(limits.max_num_seqs, limits.max_num_batched_tokens))
        runner = parts["runner"](
            self.model,
            sequences,
            pool,
            backend,
            sampler=parts["sampler"](backend),
            graph_sizes=limits.graph_sizes,
            permute_logits=scenario.model.permute_logits,
            batch_type=parts["batch"],
        )
        scheduler = parts["scheduler"](
            pool,
            sequences,
            runner,
            WaitingQueue(_policy_class(limits.policy, QUEUE_POLICIES, "key")()),
            _policy_class(limits.preemption, PREEMPTION_POLICIES, "victim")(),
            limits.max_num_batched_tokens,
            self.probe,
        )
        return parts["engine"](
            scheduler,
            parts["samples"](scheduler),
            parts["beams"](scheduler),
            cost,
            self.clock,
            StepLog(replica, self.recorder),
            max_span=1 if self.full else limits.max_span,
            prefill_only=replica >= scenario.replicas.count,
            can_crash=scenario.streaming.crash_after is not None or self.ends_reach_others,
        )

    def outputs(self) -> Outputs:
        scenario, parts, streaming = self.scenario, self.parts, self.scenario.streaming
        streamer = parts["streamer"](
            self.clock,
            self.probe,
            self.recorder.add_chunk if streaming.save_chunks else None,
            streaming.interval,
            to_ns(scenario.delays.output_ms),
            streaming.crash_after,
        )
        dispatcher = parts["dispatcher"](
            scenario.dispatch.workers, scenario.dispatch.interleave_seed
        )
        thinking = cache(partial(scenario.thinking.tokens, self.model, self.has_tokenizer))
        return parts["outputs"](
            self.model, dispatcher, streamer, self.probe, thinking, parts["stops"]
        )

    def link(self) -> Link:
        given = self.scenario.replicas.transfer
        ns_per_token = (
            self.scenario.kv_bytes_per_token() / given.gb_per_s if given.gb_per_s else 0.0
        )
        return Link(to_ns(given.latency_ms), ns_per_token, given.failure_rate, self.scenario.seed)


def _with_plugins(parts: Parts, scenario: Scenario) -> Parts:
    if scenario.pool.plugin:
        parts = {**parts, "pool": partial(parts["pool"], custom=load_plugin(scenario.pool.plugin))}
    if scenario.sampler:
        sampler = plug_in_sampler(load_plugin(scenario.sampler), scenario.sampler)
        parts = {**parts, "sampler": lambda backend: sampler}
    return parts


def _with_faults(parts: Parts, names: list[str]) -> Parts:
    if not names:
        return parts
    from testbed.faults import plant

    return plant(parts, names)


def _policy_class(name: str, built_in: Parts, method: str) -> Callable[[], Any]:
    found = built_in.get(name) or load_plugin(name)
    if not isinstance(found, type) or not callable(getattr(found, method, None)):
        raise InputError(f"{name} should be a class with a method `{method}`")
    try:
        found()
    except Exception as error:
        raise InputError(f"{name} cannot be built without arguments: {error!r}") from error
    return found
