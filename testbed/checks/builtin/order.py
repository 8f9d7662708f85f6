"""The order in which our scheduler admits, serves and preempts, as docs/scheduling.md states it."""

from itertools import count, pairwise
from typing import Any

from testbed.checks.ledger import Ledger, Life, Step
from testbed.core import events


class OrderChecks:
    """Policies that it does not know, a user's among them, may rank as they like."""

    def __init__(self, ledger: Ledger) -> None:
        self.ledger = ledger
        self._ticks = count(1)
        self._queued: dict[int, tuple[int, Any]] = {}  # by handle: when, and its rank in the queue
        self._admitted: dict[int, list[tuple[int, int, Any]]] = {}  # since a replica's last step
        self._started: dict[Life, int] = {}  # when those that run first had a row

    def _enqueue(self, handle: int, ahead: bool) -> None:
        life, tick = self.ledger.lives[handle], next(self._ticks)
        limits = self.ledger.side(life.replica).scheduler
        keys: dict[str, Any] = {"fcfs": 0, "priority": life.request.source.options.priority}
        if not life.request.beams and limits.steps_in_flight == 1:
            keys["sjf"] = (
                life.request.max_tokens - len(life.sampled),
                life.request.source.prompt_len,
            )
        if isinstance(limits.policy, str) and limits.policy in keys:
            self._queued[handle] = tick, (keys[limits.policy], -tick if ahead else tick)

    def on_added(self, event: events.Added) -> None:
        for request in event.requests:
            self._enqueue(request.handle, ahead=False)

    def on_handed_over(self, event: events.HandedOver) -> None:
        self._started.pop(self.ledger.lives[event.handoff.handle], None)

    def on_preempted(self, event: events.Preempted) -> None:
        self._enqueue(event.handle, ahead=True)

    def on_admitted(self, event: events.Admitted) -> None:
        _, rank = self._queued.pop(event.handle, (0, None))
        self._admitted.setdefault(event.replica, []).append((event.handle, next(self._ticks), rank))

    def on_step(self, step: Step) -> None:
        lives, admitted = self.ledger.lives, self._admitted.pop(step.replica, [])
        newcomers = {lives[handle] for handle, _, _ in admitted}
        victims = [lives[h] for h in step.plan.outputs.preempted] if step.plan.outputs else []
        others = [lives[h] for h in step.snapshot.running if lives[h] not in newcomers]
        for victim in victims:
            self._check_victim(victim, others, self.ledger.side(step.replica).scheduler.preemption)
        if victims and others:
            for life in newcomers.intersection(row.life for row in step.rows):
                detail = f"was admitted in the step that preempted {victims[0].name}"
                raise life.broke("preempting_step_admits_none", detail)
        self._check_admissions(admitted, step)
        for life in newcomers:
            self._started.pop(life, None)
        for row in step.rows:
            self._started.setdefault(row.life, next(self._ticks))
        self._started |= {child: self._started[parent] for child, parent in step.forks}
        for first, second in pairwise(row.life for row in step.rows):
            if self._started[first] > self._started[second]:
                detail = f"gets its tokens before {second.name}, which was admitted earlier"
                raise first.broke("served_in_order", detail)

    def _check_admissions(self, admitted: list[tuple[int, int, Any]], step: Step) -> None:
        for handle, tick, rank in admitted:
            for other in step.snapshot.waiting if rank else ():
                since, other_rank = self._queued.get(other, (tick, None))
                if since < tick and other_rank < rank:
                    detail = f"was admitted, but {self.ledger.lives[other].name} is ahead of it"
                    raise self.ledger.lives[handle].broke("admitted_in_order", detail)

    def _check_victim(self, victim: Life, others: list[Life], policy: object) -> None:
        def rank(life: Life) -> tuple[int, int]:
            by_priority = policy == "lowest_priority"
            return life.request.source.options.priority * by_priority, self._started[life]

        if policy in ("last_admitted", "lowest_priority") and victim in self._started:
            for other in filter(self._started.__contains__, others):
                if rank(other) > rank(victim):
                    detail = f"was preempted, but {policy} chooses {other.name}"
                    raise victim.broke("preempted_in_order", detail)
