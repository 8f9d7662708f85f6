"""Counts the rare states that any engine can reach, as its events show them."""

from collections import Counter

from testbed.checks.ledger import Ledger, Step
from testbed.core import events
from testbed.core.outputs import PREFILL

_IN_FLIGHT, _WINDOWS, _RESET = "scheduler.steps_in_flight", "model.kv_groups", "event.reset_cache"
# For each: the key that an engine must take to reach it, and its meaning.
STATES = {
    "cache_hit": ("pool", "a request began on cached blocks"),
    "recomputed": ("pool", "a preempted request ran again"),
    "preempted_in_flight": (_IN_FLIGHT, "a request was preempted while a step in flight had it"),
    "finished_in_flight": (_IN_FLIGHT, "a request stopped while a later step had it already"),
    "aborted_in_two_steps": (_IN_FLIGHT, "an abort met two steps in flight"),
    "drafts_accepted": ("speculative", "a step accepted all of a row's drafts"),
    "drafts_rejected": ("speculative", "a rejected draft had a block to itself"),
    "stop_among_drafts": ("speculative", "a request stopped in a step that gave it several tokens"),
    "window_moved": (_WINDOWS, "a running request gave back a block behind its window"),
    "window_hit": (_WINDOWS, "a hit was longer than a window"),
    "tier_hit": ("pool.tiers", "KV came up from a tier"),
    "tier_load_failed": ("pool.tiers.failure_rate", "a load from a tier failed"),
    "tier_store_failed": ("pool.tiers.failure_rate", "a store to a tier failed"),
    "aborted_in_load": ("pool.tiers", "a request was aborted during its load from a tier"),
    "cache_reset": (_RESET, "the prefix cache was reset"),
    "cache_reset_refused": (_RESET, "a reset was refused, since blocks were in use"),
    "at_max_model_len": ("scheduler.max_model_len", "an output was cut short by max_model_len"),
}


class RareStates:
    def __init__(self, ledger: Ledger, counters: Counter[str]) -> None:
        self.ledger, self._counters = ledger, counters
        self._preempted: set[int] = set()

    def _count(self, **reached: object) -> None:
        for name, yes in reached.items():
            if yes:
                self._counters[name] += 1

    def _steps_with(self, replica: int, handle: int) -> int:
        life, steps = self.ledger.lives[handle], self.ledger.in_flight[replica]
        return sum(any(row.life is life for row in step.rows) for step in steps)

    def on_step(self, step: Step) -> None:
        ledger = self.ledger
        windows = [group.window for group in ledger.groups if group.window]
        for new in step.plan.new:
            hit = new.computed if len(new.tokens) == new.prompt_len and not step.forks else 0
            self._count(
                cache_hit=hit,
                window_hit=any(hit > window for window in windows),
                recomputed=new.handle in self._preempted,
            )
            self._preempted.discard(new.handle)
        for row in step.rows:
            if row.drafts:
                size = ledger.block_size(0)
                self._count(
                    drafts_accepted=row.computed == row.end,
                    drafts_rejected=(row.computed - 1) // size < (row.end - 1) // size,
                )
            if windows:
                tables = step.snapshot.tables.get(row.life.request.handle, ())
                self._count(window_moved=any(-1 in table for table in tables))

    def on_aborted(self, event: events.Aborted) -> None:
        self._count(
            aborted_in_two_steps=any(self._steps_with(event.replica, h) > 1 for h in event.handles)
        )

    def on_reported(self, event: events.Reported | events.Updated) -> None:
        replica, outputs = event.replica, event.outputs
        self._preempted.update(outputs.preempted)
        for handle in outputs.preempted:
            self._count(preempted_in_flight=self._steps_with(replica, handle))
        for handle, outcome, *_ in outputs.finished:
            request = self.ledger.lives[handle].request
            self._count(
                finished_in_flight=outcome == "stop" and self._steps_with(replica, handle),
                stop_among_drafts=outcome == "stop" and _tokens_of(handle, event) > 1,
                at_max_model_len=outcome == "length"
                and request.max_tokens < request.source.max_tokens,
            )
        if outputs.cache_reset is not None:
            self._count(
                cache_reset=outputs.cache_reset, cache_reset_refused=not outputs.cache_reset
            )

    on_updated = on_reported

    def on_transfer_ended(self, event: events.TransferEnded) -> None:
        transfer = event.transfer
        if transfer.tier != PREFILL:
            load, life = transfer.direction == "load", self.ledger.lives.get(transfer.handle)
            self._count(
                tier_hit=load and event.ok,
                tier_load_failed=load and not event.ok,
                tier_store_failed=not load and not event.ok,
                aborted_in_load=load and life and life.aborted,
            )


def _tokens_of(handle: int, event: events.Reported | events.Updated) -> int:
    outputs = event.outputs
    if outputs.handles is None or outputs.tokens is None:
        return 0
    return int((outputs.tokens[:, outputs.handles == handle] >= 0).sum())
