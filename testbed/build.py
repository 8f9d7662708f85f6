"""Assembles a system from a scenario and one table of parts.

A plug-in or a planted fault replaces an entry of the table, and nothing else knows of it.
"""

from collections.abc import Mapping
from dataclasses import fields
from functools import cache, partial
from importlib import import_module
from typing import Any

from testbed import backends
from testbed.checks.idle import IdleAudit
from testbed.core.errors import InputError
from testbed.core.events import ClientEvent
from testbed.core.outputs import PREFILL
from testbed.core.plan import Model
from testbed.core.plugins import load_plugin, policy_factory
from testbed.core.probe import Probe
from testbed.core.records import Recorder
from testbed.core.step import ModelRunner
from testbed.models import load_model
from testbed.pool import create_pool
from testbed.runners import create_runner, plug_in_sampler
from testbed.runners.grammars import new_matcher
from testbed.runners.staging import StagedBatch
from testbed.scenario.engine_schema import Tier
from testbed.scenario.fields import name_and_args, to_ns
from testbed.scenario.schema import Scenario
from testbed.scenario.serving_schema import Transfer
from testbed.scheduler.factory import SCHEDULER_PARTS, builtin_engine
from testbed.serving.cluster import Cluster
from testbed.serving.dispatch import Dispatcher
from testbed.serving.front_end import Delays, FrontEnd
from testbed.serving.output_buffer import OutputBuffer
from testbed.serving.outputs import Outputs
from testbed.serving.results import Results
from testbed.serving.routers import ROUTERS
from testbed.serving.settings import SettingsCache
from testbed.serving.steering import Steering
from testbed.serving.stops import Stops
from testbed.serving.streamer import Streamer
from testbed.serving.system import System
from testbed.sim.clock import Clock
from testbed.sim.cost import Cost, make_cost
from testbed.sim.engine import Engine, Listener
from testbed.sim.kinds import (
    EngineKind,
    Replica,
    kv_groups,
    require_supported,
    speculation,
)
from testbed.sim.link import Link
from testbed.sim.step_log import StepLog
from testbed.sim.transfers import Transfers

Parts = Mapping[str, Any]

PARTS: Parts = {
    "pool": create_pool,
    "sampler": lambda backend: None,  # None: the built-in one, inside the compiled loop
    "batch": StagedBatch,
    "runner": create_runner,
    "tier": create_pool,
    **SCHEDULER_PARTS,
    "transfers": Transfers,
    "engine": Engine,
    "cluster": Cluster,
    "dispatcher": Dispatcher,
    "stops": Stops,
    "streamer": Streamer,
    "outputs": Outputs,
    "results": Results,
    "settings": SettingsCache,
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
    if scenario.model.kind == "lengths" and backend == "auto":
        backend = "cpu"
    return _Assembly(scenario, recorder, backends.resolve(backend), parts, reacts).system()


class _Assembly:
    def __init__(
        self, scenario: Scenario, recorder: Recorder, backend: str, parts: Parts, reacts: bool
    ) -> None:
        self.scenario, self.recorder, self.backend = scenario, recorder, backend
        # Then no replica may run past the end of another's step.
        several = scenario.replicas.count + scenario.replicas.prefill > 1
        self.interleaved = several and (reacts or scenario.streaming.save_chunks)
        self.builtin, self.full = scenario.engine.kind == "builtin", scenario.checks == "full"
        kind = _engine_kind(scenario, parts)
        require_supported(scenario, scenario.engine.kind, kind.features)
        self.about = {"kind": scenario.engine.kind, "version": kind.version()}
        self.parts = _with_faults(_with_plugins(parts, scenario), scenario)
        settings = scenario.model.model_dump(exclude={"permute_logits", "kv_groups"})
        self.model: Model = load_model(
            settings.pop("kind"), **settings, kv_groups=kv_groups(scenario)
        )
        for place, options in scenario.workload.all_options():
            if options.guided:  # a bad grammar is refused before anything runs
                key = ".".join(map(str, (*place, "guided")))
                new_matcher(self.model, *options.guided.grammar(), key)
        self.has_tokenizer = scenario.model.kind == "hf" and self.model.has_text
        limits = self.model.max_length, scenario.scheduler.max_model_len
        self.max_model_len = min(filter(None, limits), default=None)
        self.clock = Clock()
        self.probe = Probe()
        self.probe.audits.append(IdleAudit())
        if self.full:
            from testbed.checks.full import with_full_checks

            self.parts = with_full_checks(self.parts, scenario, self.model, self.clock, self.probe)

    def system(self) -> System:
        scenario, parts = self.scenario, self.parts
        results = self.results()
        events = [ClientEvent(to_ns(event.at_ms), *event.action()) for event in scenario.events]
        watch_all = bool(
            results.streamer.listened_to
            or scenario.dispatch.workers
            or any(event.action == "raise_in_worker" for event in events)
        )
        thinking = cache(partial(scenario.thinking.tokens, self.model, self.has_tokenizer))
        new_cluster = partial(
            parts["cluster"],
            new_engines=self.engines,
            new_router=policy_factory(*name_and_args(scenario.replicas.router), ROUTERS, "route"),
            results=results,
            steering=Steering(results.outputs.new_stops, thinking, self.probe),
            # A lane reads the step that was executed last, column for column.
            reads_lanes=self.builtin and not self.runs_ahead() and not scenario.speculative,
        )
        settings = parts["settings"](
            self.model,
            self.max_model_len,
            scenario.streaming.interval,
            watch_all,
            always_text=self.has_tokenizer,
            builtin_engine=self.builtin,
        )
        given = scenario.delays
        delays = (to_ns(getattr(given, key.name.replace("_ns", "_ms"))) for key in fields(Delays))
        front_end = parts["front_end"](new_cluster, results, settings, Delays(*delays))
        return System(self.backend, self.about, self.model, front_end, events)

    def runs_ahead(self) -> bool:
        sides = self.scenario, self.scenario.on_prefill_side()
        return any(side.scheduler.steps_in_flight > 1 for side in sides)

    def results(self) -> Results:
        scenario, parts, streaming = self.scenario, self.parts, self.scenario.streaming
        streamer = parts["streamer"](
            OutputBuffer(self.recorder),
            self.probe,
            self.recorder.add_chunk if streaming.save_chunks else None,
            to_ns(scenario.delays.output_ms),
            streaming.crash_after,
            [tier.name for tier in scenario.pool.tiers],
        )
        dispatcher = parts["dispatcher"](
            scenario.dispatch.workers, scenario.dispatch.interleave_seed
        )
        outputs = parts["outputs"](self.model, dispatcher, self.probe, parts["stops"])
        return parts["results"](outputs, streamer, self.recorder, self.clock)

    def engines(self, listener: Listener) -> list[Engine]:
        engines: list[Engine] = []
        replicas = self.scenario.replicas
        for prefill_only, count in (False, replicas.count), (True, replicas.prefill):
            if not count:
                continue
            scenario = self.scenario.on_prefill_side() if prefill_only else self.scenario
            cost = make_cost(scenario)
            # The lengths model has no KV, so a device would have nothing to do.
            backend = "cpu" if scenario.model.kind == "lengths" else self.backend
            for number in range(len(engines), len(engines) + count):
                replica = Replica(
                    scenario, number, prefill_only, backend,
                    self.model.vocab_size, self.max_model_len, self.probe, self.scenario,
                )  # fmt: skip
                engines.append(self.engine(replica, cost, listener))
        return engines

    def engine(self, replica: Replica, cost: Cost, listener: Listener) -> Engine:
        scenario = replica.scenario
        scheduler = _engine_kind(scenario, self.parts).scheduler(replica)
        runner = self.runner(replica, scheduler.num_slots)
        if self.full:
            from testbed.checks.full import watch

            watch(self.probe, replica.number, scheduler)
        can_crash = scenario.streaming.crash_after is not None
        # A span is cut to fit before the next event while its n-gram drafts are still unknown.
        may_overrun = scenario.speculative and scenario.speculative.method and not cost.monotonic
        one_by_one = self.full or scenario.dispatch.workers or can_crash or may_overrun
        return self.parts["engine"](
            scheduler,
            runner,
            self.transfers(replica, runner),
            cost,
            self.clock,
            StepLog(replica.number, self.recorder),
            self.probe,
            listener,
            max_span=1 if one_by_one else scenario.scheduler.max_span,
            prefill_only=replica.prefill_only,
            affects_others=can_crash or self.interleaved,
        )

    def runner(self, replica: Replica, num_slots: int) -> ModelRunner:
        scenario = replica.scenario
        return self.parts["runner"](
            self.model,
            num_slots,
            scenario.pool.num_blocks,
            scenario.pool.block_size,
            replica.backend,
            speculation=speculation(scenario),
            stops=self.builtin,
            sampler=self.parts["sampler"](replica.backend),
            graph_sizes=scenario.scheduler.graph_sizes,
            permute_logits=scenario.model.permute_logits,
            batch_type=self.parts["batch"],
        )

    def transfers(self, replica: Replica, runner: ModelRunner) -> Transfers:
        scenario, tiers = replica.scenario, replica.scenario.pool.tiers
        links = {(t.name, way): self.link(t) for t in tiers for way in ("load", "store")}
        links[PREFILL, "load"] = self.link(scenario.replicas.transfer, shared=scenario.version > 1)
        sizes = {tier.name: tier.num_blocks for tier in tiers}
        return self.parts["transfers"](runner, links, sizes, scenario.seed)

    def link(self, given: Tier | Transfer, shared: bool = True) -> Link:
        ns_per_token = self.scenario.kv_bytes_per_token() / given.gb_per_s if given.gb_per_s else 0
        return Link(self.clock, to_ns(given.latency_ms), ns_per_token, given.failure_rate, shared)


def _engine_kind(scenario: Scenario, parts: Parts) -> EngineKind:
    if scenario.engine.kind == "builtin":
        return builtin_engine(parts)
    return import_module(f"testbed.adapters.{scenario.engine.kind}").ENGINE


def _with_plugins(parts: Parts, scenario: Scenario) -> Parts:
    if scenario.pool.plugin:
        name, args = name_and_args(scenario.pool.plugin)
        custom = partial(load_plugin(name), **args) if args else load_plugin(name)
        parts = {**parts, "pool": partial(parts["pool"], custom=custom)}
    if scenario.sampler:
        sampler = plug_in_sampler(load_plugin(scenario.sampler), scenario.sampler)
        parts = {**parts, "sampler": lambda backend: sampler}
    return parts


def _with_faults(parts: Parts, scenario: Scenario) -> Parts:
    if not scenario.faults:
        return parts
    from testbed.faults import find, plant

    replaced = {
        "pool": scenario.pool.plugin and "pool.plugin",
        "sampler": scenario.sampler and "sampler",
    }
    if scenario.engine.kind != "builtin":
        replaced |= dict.fromkeys(("pool", *SCHEDULER_PARTS), "engine.kind")
    for fault in map(find, scenario.faults):
        if key := replaced.get(fault.part):
            raise InputError(f"the fault {fault.name} is planted in a part that {key} replaces")
    return plant(parts, scenario.faults)
