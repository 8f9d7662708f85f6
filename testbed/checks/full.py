"""`checks: full`: every invariant, after every step. No checker knows which parts are in use.

A checker has a method for each kind of event that it follows: `on_added` for `Added`, and so on.
"""

from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import Any, get_args

import numpy as np
from pydantic.alias_generators import to_snake

from testbed.checks import builtin
from testbed.checks.alone import RunAlone
from testbed.checks.chunks import ChunkChecks
from testbed.checks.draws import DrawChecks
from testbed.checks.journal import Journal
from testbed.checks.kv import KvChecks
from testbed.checks.ledger import Ledger, Step
from testbed.checks.leftovers import check_leftovers
from testbed.checks.lifecycle import LifecycleChecks
from testbed.checks.padding import WatchedBatch
from testbed.checks.source_lines import crash_lines
from testbed.checks.states import RareStates
from testbed.checks.steps import StepChecks
from testbed.checks.tokens import TokenChecks
from testbed.core.errors import InvariantError
from testbed.core.events import Event, Scheduled
from testbed.core.plan import NO_TOKEN, Model
from testbed.core.probe import Observer, Probe
from testbed.core.scheduler import Scheduler
from testbed.core.step import ModelOutput
from testbed.sampling import Sampler
from testbed.scenario.schema import Scenario
from testbed.sim.clock import Clock


@cache
def _methods(checker: type) -> dict[type, str]:
    names = {kind: f"on_{to_snake(kind.__name__)}" for kind in (*get_args(Event), Step)}
    return {kind: name for kind, name in names.items() if hasattr(checker, name)}


class FullChecks(Observer):
    """Hands each event to the checkers. They get an executed plan as a `Step`."""

    def __init__(self, scenario: Scenario, clock: Clock) -> None:
        self._schedulers: dict[int, Scheduler] = {}
        schedulers = self._schedulers
        self.ledger = Ledger(scenario, lambda: clock.now, lambda at: schedulers[at].snapshot())
        self.journal = Journal(self.ledger)
        self._handlers: dict[type, list[Callable[[Any], None]]] = {}
        self._kv = KvChecks(self.ledger)
        self.add(self.ledger, self._kv)

    def add(self, *checkers: Any) -> None:
        for checker in checkers:
            for kind, name in _methods(checker.__class__).items():
                self._handlers.setdefault(kind, []).append(getattr(checker, name))

    def watch(self, replica: int, scheduler: Scheduler) -> None:
        self._schedulers[replica] = scheduler
        if hasattr(scheduler, "may_refuse"):
            self.ledger.may_refuse[replica] = scheduler.may_refuse

    def on(self, event: Event) -> None:
        seen = self.ledger.step(event) if isinstance(event, Scheduled) else event
        self.journal.add(seen)
        for handler in self._handlers.get(type(seen), ()):
            handler(seen)

    def on_idle(self, system: Any) -> None:
        for replica in self._schedulers:
            self._kv.check_cached(replica, self.ledger.snapshot(replica))
        check_leftovers(system, {life.request.source.id for life in self.ledger.lives.values()})

    def story(self, error: InvariantError) -> list[str]:
        if error.invariant == "kv_matches_tokens" and "found" not in error.facts:
            self._say_what_was_read(error)
        source = getattr(self._schedulers.get(0), "source", None)
        return self.journal.story(error) + crash_lines(error, source)

    def _say_what_was_read(self, error: InvariantError) -> None:
        """The model has met wrong KV, and stopped a step. Our copy of the KV knows more of it."""
        for event in self._kv.next_to_run():
            columns = len(event.plan.slots) + len(event.plan.forks)
            nothing = ModelOutput(
                1, np.full((1, columns), NO_TOKEN, np.int32), np.zeros(columns, np.int32)
            )
            try:
                self.journal.add(step := self.ledger.step(Scheduled(*event, nothing, ())))
                self._kv.on_step(step)
            except InvariantError as found:
                if found.invariant == error.invariant:
                    error.detail, error.request = found.detail, found.request
                    error.block, error.facts = found.block, found.facts


def with_full_checks(
    parts: Mapping[str, Any], scenario: Scenario, model: Model, clock: Clock, probe: Probe
) -> Mapping[str, Any]:
    """Add the checkers to `probe`, and return the parts with proxies around those watched."""
    checks, draws, alone = FullChecks(scenario, clock), DrawChecks(), None
    probe.observers.append(checks)
    ledger = checks.ledger
    max_length = min(
        filter(None, [model.max_length, scenario.scheduler.max_model_len]), default=None
    )
    if is_predictable(scenario):
        # Judging a draw costs more than all else, and tells nothing about another engine.
        sampler = partial(draws.sample, Sampler("cpu"), True) if ledger.builtin else Sampler("cpu")
        alone = RunAlone(model, scenario.thinking.tokens(model, False), sampler, max_length)
    checks.add(
        draws,
        RareStates(ledger, probe.counters),
        StepChecks(ledger),
        LifecycleChecks(ledger, max_length, model.has_text),
        TokenChecks(ledger, alone),
        ChunkChecks(ledger),
    )

    def judged_sampler(backend: str) -> Any:
        """Where the built-in one has a compiled loop it stays there, held to the run alone."""
        found = parts["sampler"](backend)
        if found is None and scenario.model.permute_logits:
            found = Sampler(backend)
        return found and partial(draws.sample, found, hasattr(found, "probs"))

    watched = {**parts, "sampler": judged_sampler, "batch": _watched_batch(parts["batch"])}
    if ledger.builtin:
        watched |= builtin.add_checks(checks.add, parts, ledger, checks.journal)
    return watched


@cache
def _watched_batch(batch: type) -> type:
    return type("Batch", (WatchedBatch, batch), {})


def watch(probe: Probe, replica: int, scheduler: Scheduler) -> None:
    """Let the checkers take snapshots of a replica's scheduler."""
    for observer in probe.observers:
        if isinstance(observer, FullChecks):
            observer.watch(replica, scheduler)


def is_predictable(scenario: Scenario) -> bool:
    """torch rounds differently in another batch, and a user's sampler has its own numbers."""
    return scenario.model.kind != "hf" and not scenario.sampler
