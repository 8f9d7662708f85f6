"""What must hold of every step: its limits, its blocks, and that the system gets somewhere."""

from collections import Counter
from typing import Any

import numpy as np

from testbed.core.errors import InvariantError
from testbed.core.plan import Output, Span
from testbed.core.probe import Observer
from testbed.engine.job import Job
from testbed.runners.staging import StagedBatch
from testbed.scenario.fields import to_ns
from testbed.scenario.schema import Scenario


class WatchedBatch(StagedBatch):
    """Goes before the class that it watches, among the bases of a batch."""

    def stage(self, plan: Any, places: int) -> None:
        super().stage(plan, places)
        slots = plan.slots
        if len(staged := self.rows["slot"][self.rows["slot"] >= 0]) != len(slots):
            detail = f"the step is for slots {slots.tolist()}, but would run {staged.tolist()}"
            raise InvariantError("padded_equals_unpadded", detail)


class StepChecks(Observer):
    def __init__(self, scenario: Scenario) -> None:
        self.limits = scenario.scheduler
        # A prefill fills at most the pool, a token a step, and a beam group recomputes each beam.
        self.patience = 1000 + 4 * scenario.pool.num_blocks * scenario.pool.block_size
        self._barren: Counter[int] = Counter()  # steps without a new token, by replica
        self.latency_ns = to_ns(scenario.replicas.transfer.latency_ms)
        self._due_ns: dict[Job, int] = {}
        self._draws: Counter[Job] = Counter()
        self._transfers: dict[Job, list[tuple[Any, list[int]]]] = {}

    def on_event(self, kind: str, subject: Any, detail: Any) -> None:
        if kind == "commit":
            self._check_owners(subject)
        elif kind == "end":
            self._barren.clear()
            del self._draws[subject]
        elif kind == "transfer":
            sides = (subject.transfer.source, subject.transfer.target)
            self._transfers[subject] = [(e, b.tolist()) for e, b in zip(sides, detail, strict=True)]
            self._due_ns[subject] = sides[0].clock.now + self.latency_ns
        elif kind == "transfer_end" and subject in self._transfers:
            self._check_transfer(subject, copied=detail)

    def _check_transfer(self, job: Job, copied: bool) -> None:
        (source, _), (_, targets) = self._transfers.pop(job)
        due_ns, block = self._due_ns.pop(job), next(iter(targets), None)
        if copied and not source.alive:
            detail = f"its KV came from replica {source.replica}, which is dead"
            raise InvariantError("dead_replicas_do_nothing", detail, job.id, block)
        if source.alive and source.clock.now < due_ns:
            detail = f"its blocks were let go, while the write lasts until {due_ns / 1e6:g} ms"
            raise InvariantError("held_until_transfer_ends", detail, job.id, block)

    def on_span(self, engine: Any, span: Span, output: Output) -> None:
        sequences, tokens = len(span.slots) + len(span.forks), int(span.counts.sum())
        if sequences > self.limits.max_num_seqs or tokens > self.limits.max_num_batched_tokens:
            detail = f"the step has {sequences} sequences and {tokens} tokens"
            raise InvariantError("step_within_limits", detail)
        if not engine.alive:
            raise InvariantError(
                "dead_replicas_do_nothing", f"replica {engine.replica} took a step"
            )
        lengths = engine.pool.seen.lengths
        for slot in span.slots.tolist():
            if lengths.get(slot) != (computed := engine.sequences.computed[slot]):
                detail = f"it has KV for {computed} tokens, and room for {lengths.get(slot)}"
                raise InvariantError("table_fits_length", detail, engine.scheduler.jobs[slot].id)
        for job, sides in self._transfers.items():
            for block in (block for side, blocks in sides if side is engine for block in blocks):
                if not engine.pool.seen.holds[block]:
                    detail = "the block is in a transfer, and has no hold"
                    raise InvariantError("held_until_transfer_ends", detail, job.id, block)
        self._check_progress(engine, span, output)

    def _check_progress(self, engine: Any, span: Span, output: Output) -> None:
        """A job has so many tokens and a token takes so many steps: every run drains."""
        drawn = span.slots[output.tokens[0, : len(span.slots)] >= 0].tolist()
        for slot in drawn + [int(group.slots[0]) for group in span.beams]:
            job = engine.scheduler.jobs[slot]
            self._draws[job] += 1
            if self._draws[job] > job.request.max_tokens:
                detail = f"it has been given more than its {job.request.max_tokens} tokens"
                raise InvariantError("makes_progress", detail, job.id)
        self._barren[engine.replica] += 1
        if span.beams or np.any(output.tokens >= 0):
            self._barren[engine.replica] = 0
        elif self._barren[engine.replica] > self.patience:
            raise InvariantError("makes_progress", f"{self.patience} steps gave no new token")

    def _check_owners(self, engine: Any) -> None:
        scheduler = engine.scheduler
        reserved = {job.slots[0] for job in self._transfers if job.engine is engine and job.slots}
        for slot, table in engine.pool.seen.tables.items():
            if slot not in scheduler.order and slot not in reserved and table:
                detail = f"slot {slot} still has the table {table}, and nothing runs there"
                raise InvariantError("table_has_owner", detail, block=table[0])
