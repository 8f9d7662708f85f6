"""Remembers what has lately happened, to tell the story behind a broken invariant."""

from collections import deque
from collections.abc import Collection
from typing import Any, NamedTuple

from testbed.core.errors import InvariantError
from testbed.core.plan import Output, Span
from testbed.core.pool import PoolSnapshot
from testbed.core.probe import Observer
from testbed.engine.job import Job
from testbed.sim.clock import Clock

_KEPT, _TOLD, _LISTED = 20_000, 16, 12


class Entry(NamedTuple):
    time_ns: int
    text: str
    requests: Collection[str]
    blocks: Collection[int] = ()


def name_of(job: Job) -> str:
    several = job.settings.n > 1 and not job.search
    return f"{job.id}_{job.sample}" if several else job.id


def _listed(blocks: list[int]) -> str:
    return str(blocks) if len(blocks) <= _LISTED else f"{len(blocks)} blocks"


class Journal(Observer):
    def __init__(self, clock: Clock, replicas: int) -> None:
        self.clock, self._several = clock, replicas > 1
        self.owners: dict[tuple[int, int], Job] = {}  # the last job in each (replica, slot)
        self._entries: deque[Entry] = deque(maxlen=_KEPT)

    def note(self, text: str, requests: Collection[str] = (), blocks: Collection[int] = ()) -> None:
        self._entries.append(Entry(self.clock.now, text, requests, blocks))

    def on_replica(self, replica: int) -> str:
        return f" on replica {replica}" if self._several else ""

    def note_tables(self, replica: int, action: str, old: PoolSnapshot, new: PoolSnapshot) -> None:
        """Note each table that an update of the pool has changed."""
        for slot in sorted(old.tables.keys() | new.tables.keys()):
            before, after = old.tables.get(slot, []), new.tables.get(slot, [])
            if before != after and (job := self.owners.get((replica, slot))):
                who = name_of(job) + (f" (slot {slot})" if job.search else "")
                change = f"{_listed(before)} -> {_listed(after)}"
                text = f"{action}{self.on_replica(replica)}: the table of {who} went {change}"
                self.note(text, [job.id], {*before} ^ {*after})

    def on_event(self, kind: str, subject: Any, detail: Any) -> None:
        if kind == "submit":
            names = [request.id for request in subject]
            self.note(f"the client submitted {', '.join(names)}", names)
        elif kind == "client":
            target = str(subject.target)
            self.note(f"event {subject.action}: {target}", [target, target.rpartition("_")[0]])
        elif kind == "replica_died":
            self.note(f"replica {subject.replica} died")
        elif kind == "attempt":
            if attempt := subject[0].call.attempt:
                self.note(f"attempt {attempt + 1} of {subject[0].id} began", [subject[0].id])
        elif kind not in ("commit", "chunk"):
            self._on_job(kind, subject, detail)

    def _on_job(self, kind: str, job: Job, detail: Any) -> None:
        blocks: list[int] = []
        if kind == "admit":
            replica = job.engine.replica
            self.owners.update({(replica, slot): job for slot in job.slots})
            blocks = job.engine.pool.table(job.slots[0]).tolist()
            text = f"was admitted{self.on_replica(replica)} with {detail} tokens cached: "
            text += _listed(blocks)
        elif kind == "transfer":
            sources, targets = (side.tolist() for side in detail)
            text = f"began a transfer from {_listed(sources)} to {_listed(targets)}"
            blocks = sources + targets
        elif kind == "transfer_end":
            text = "had its KV copied" if detail else "lost its transfer"
        elif kind == "preempt":
            text = "was preempted"
        elif kind == "end":
            text = f"left the scheduler: {detail[0]}"
        else:
            text = f"was completed as {detail.outcome} with {len(detail.tokens)} tokens"
            text += f" ({detail.reason})" if detail.reason else ""
        self.note(f"{name_of(job)} {text}", [job.id], blocks)

    def on_span(self, engine: Any, span: Span, output: Output) -> None:
        for child, _ in span.forks:
            self.owners[engine.replica, child] = engine.scheduler.jobs[child]

    def story(self, error: InvariantError) -> list[str]:
        def about_block(entry: Entry) -> bool:
            return error.block in entry.blocks

        if error.block is not None and error.request is None:
            last = next(filter(about_block, reversed(self._entries)), None)
            error.request = next(iter(last.requests), None) if last else None
        entries = [
            entry
            for entry in self._entries
            if error.request is None
            or not (entry.requests or entry.blocks)
            or error.request in entry.requests
            or about_block(entry)
        ]
        return [f"{entry.time_ns / 1e6:>10g} ms  {entry.text}" for entry in entries[-_TOLD:]]
