"""Remembers what has lately happened, to tell the story behind a broken invariant."""

from collections import deque
from collections.abc import Collection, Iterator, Sequence
from itertools import chain
from typing import Any, NamedTuple

from testbed.checks.ledger import Ledger, Life, Step
from testbed.core import events
from testbed.core.errors import InvariantError
from testbed.core.outputs import EngineOutputs, Transfer
from testbed.core.scheduler import SchedulerSnapshot

_KEPT, _TOLD, _LISTED = 20_000, 20, 12
_LARGE_POOL = 1000  # blocks; thousands of its snapshots would fill the memory


class Note(NamedTuple):
    """A line of a story. One that names no request and no block is part of every story."""

    text: str
    requests: Collection[str] = ()
    blocks: Collection[int] = ()


def listed(blocks: Sequence[int]) -> str:
    return str(list(blocks)) if len(blocks) <= _LISTED else f"{len(blocks)} blocks"


def _about(life: Life, text: str, blocks: Collection[int] = ()) -> Note:
    return Note(f"{life.name} {text}", [life.request.source.id], blocks)


class Journal:
    """Events are only kept, and put into words if something breaks."""

    def __init__(self, ledger: Ledger) -> None:
        self.ledger = ledger
        self._events: deque[tuple[int, Any]] = deque(maxlen=_KEPT)
        self._tables: dict[tuple[Life, int], list[list[int]]] = {}  # as last told

    def add(self, event: Any) -> None:
        if isinstance(event, Step) and event.plan.tables.num_blocks > _LARGE_POOL:
            queues = event.snapshot.waiting, event.snapshot.running
            event = event._replace(snapshot=SchedulerSnapshot(*queues, tables={}, free=()))
        self._events.append((self.ledger.now(), event))

    def story(self, error: InvariantError) -> list[str]:
        """What has happened to an error's block or request. It also gets the events themselves."""
        error.events = [event for _, event in self._events]
        notes = [(time, note) for time, event in self._events for note in self._notes(event)]
        if error.request is None:
            users = (note.requests for _, note in reversed(notes) if error.block in note.blocks)
            error.request = next(chain.from_iterable(users), None)
        stuck = error.invariant == "makes_progress"  # then all requests are part of it
        lines = [
            f"{time / 1e6:>10g} ms  {note.text}"
            for time, note in notes
            if error.request in (None, *note.requests)
            or error.block in note.blocks
            or stuck
            or not (note.requests or note.blocks)
        ]
        return lines[-_TOLD:]

    def _on(self, replica: int) -> str:
        replicas = self.ledger.scenario.replicas
        return f" on replica {replica}" if replicas.count + replicas.prefill > 1 else ""

    def _notes(self, event: Any) -> Iterator[Note]:
        lives = self.ledger.lives
        match event:
            case Note():
                yield event
            case events.Submitted(requests):
                names = [request.id for request in requests]
                yield Note(f"the client submitted {', '.join(names)}", names)
            case events.ClientEvent(_, action, target):
                names = [str(target), str(target).rpartition("_")[0]]
                for_all = action in ("shutdown", "reset_cache", "kill_replica")
                yield Note(f"event {action}: {target}", () if for_all else names)
            case events.AttemptStarted(requests, attempt) if attempt:
                yield _about(lives[requests[0].handle], f"began attempt {attempt + 1}")
            case events.Aborted(replica, handles):
                for handle in handles:
                    yield _about(lives[handle], f"was aborted{self._on(replica)}")
            case events.Admitted(replica, handle, hit):
                yield _about(lives[handle], f"was admitted{self._on(replica)}, {hit} tokens cached")
            case Step():
                yield from self._step(event)
            case events.Reported(replica, outputs) | events.Updated(replica, _, outputs):
                yield from self._outputs(replica, outputs)
            case events.TransferStarted(replica, transfer):
                yield self._transfer(replica, transfer, "began")
            case events.TransferEnded(replica, transfer, ok):
                yield self._transfer(replica, transfer, "ended" if ok else "failed")
            case events.ReplicaDied(replica):
                yield Note(f"replica {replica} died")
            case events.Result(request, record):
                text = f"was completed as {record.outcome} with {len(record.tokens)} tokens"
                yield _about(
                    lives[request.handle], text + f" ({record.reason})" * bool(record.reason)
                )

    def _step(self, step: Step) -> Iterator[Note]:
        for row in step.rows:
            last = f"s {row.start} to {row.end - 1}" if row.end - row.start > 1 else f" {row.start}"
            text = f"computed position{last}{self._on(step.replica)}"
            text += f", {row.drafts} of them drafts" * bool(row.drafts)
            before, self._tables[row.life, row.slot] = (
                self._tables.get((row.life, row.slot)),
                row.tables,
            )
            if before != row.tables:
                text += f" in {' and '.join(map(listed, row.tables))}"
            text += f", and sampled {row.sampled}" * bool(row.sampled)
            yield _about(row.life, text, set(chain.from_iterable(row.tables)))

    def _outputs(self, replica: int, outputs: EngineOutputs) -> Iterator[Note]:
        lives = self.ledger.lives
        for handle in filter(lives.__contains__, outputs.preempted):
            yield _about(lives[handle], "was preempted")
        for finished in outputs.finished:
            if finished.handle in lives:
                yield _about(lives[finished.handle], f"left the scheduler: {finished.outcome}")
        if outputs.cache_reset is not None:
            yield Note(
                f"the cache{self._on(replica)} was{' not' * (not outputs.cache_reset)} reset"
            )

    def _transfer(self, replica: int, transfer: Transfer, verb: str) -> Note:
        blocks, life = transfer.blocks.tolist(), self.ledger.lives.get(transfer.handle)
        way = "from {} to {}" if transfer.direction == "load" else "from {1} to {0}"
        text = f"a {transfer.direction} of positions {transfer.start} to {transfer.end - 1}"
        text += f" {way.format(transfer.tier, listed(blocks))}{self._on(replica)} {verb}"
        return (
            Note(f"for {life.name}, {text}", [life.request.source.id], blocks)
            if life
            else Note(text, (), blocks)
        )
