"""A copy of the KV in which each slot names the prefix that was written there.

It follows plans, copies and transfers, so it serves any engine and any model. Unlike the model's
own KV it knows salts, groups and cache resets, and every position that a row may read is compared.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from testbed.checks.ledger import Ledger, Row, Step
from testbed.core import events
from testbed.core.errors import InvariantError
from testbed.core.outputs import PREFILL, Transfer
from testbed.core.plan import Ints
from testbed.core.scheduler import CachedBlock, SchedulerSnapshot

UNWRITTEN, UNUSABLE = 0, 1  # the latter is the KV of a rejected draft
FOUND = {
    "no block": "its table has no block there",
    "unwritten": "that slot was never written",
    "other": "that slot holds the KV of other tokens",
    "stale": "that slot was written before the cache was reset",
}


class Block(NamedTuple):
    slots: tuple[int, ...] = ()
    resets: int = 0  # that came before its first slot was written


_EMPTY = Block()
Blocks = dict[int, Block]


def _pieces(start: int, end: int, size: int) -> Iterator[tuple[int, int, int]]:
    """For each block that has some of these positions: its place in the table, and which."""
    for place in range(start // size, -(-end // size)):
        yield place, max(start, place * size), min(end, (place + 1) * size)


class KvChecks:
    def __init__(self, ledger: Ledger) -> None:
        self.ledger = ledger
        self._memory: dict[tuple[int, str], Blocks] = defaultdict(dict)  # by replica and tier
        self._resets: dict[int, int] = defaultdict(int)
        # The plans that have yet to run, each with the count of resets as it was made.
        self._planned: dict[int, list[tuple[events.Planned, int]]] = defaultdict(list)
        self._chains: dict[tuple[int, int, int], tuple[list[int], list[int]]] = {}  # by slot
        self._handoffs: dict[int, tuple[int, list[list[int]]]] = {}  # by handle
        self._loading: dict[int, dict[int, Transfer]] = defaultdict(dict)  # by replica and block
        self._verified: dict[tuple[int, int], tuple[CachedBlock, Block]] = {}

    def on_reported(self, event: events.Reported | events.Updated) -> None:
        self._copy(event.replica, event.outputs.copies)
        self._resets[event.replica] += bool(event.outputs.cache_reset)

    on_updated = on_reported

    def on_planned(self, event: events.Planned) -> None:
        self._planned[event.replica].append((event, self._resets[event.replica]))

    def next_to_run(self) -> list[events.Planned]:
        return [plans[0][0] for plans in self._planned.values() if plans]

    def on_step(self, step: Step) -> None:
        """As in attention, all rows write before any reads."""
        _, resets = self._planned[step.replica].pop(0)
        self._copy(step.replica, step.plan.copies)
        groups = range(len(self.ledger.groups))
        work = [(row, g, self._chain(step.replica, row, g)) for row in step.rows for g in groups]
        for row, group, wanted in work:
            self._write(step.replica, row, group, wanted, resets)
        for row, group, wanted in work:
            if not row.unwanted:
                self._read(step.replica, row, group, wanted, resets)
        if not self._planned[step.replica]:
            self.check_cached(step.replica, step.snapshot)

    def _chain(self, replica: int, row: Row, group: int) -> list[int]:
        """What belongs at each position of a row."""
        tokens, values = self._chains.get((replica, row.slot, group), ([], []))
        if tokens is not row.tokens:
            tokens, values = self._chains[replica, row.slot, group] = row.tokens, []
        return _extend(values, tokens, group, row.life.request.salt)

    def _write(self, replica: int, row: Row, group: int, wanted: list[int], resets: int) -> None:
        memory, size = self._memory[replica, "device"], self.ledger.block_size(group)
        values = wanted[row.start : row.computed] + [UNUSABLE] * (row.end - row.computed)
        for place, start, end in _pieces(row.start, row.end, size):
            table = row.tables[group]
            if place >= len(table) or (block := table[place]) < 0:
                if row.unwanted:
                    continue
                raise self._wrong(row, group, start, "no block", "writes")
            if block in self._loading[replica]:
                detail = "writes a block that a load has yet to fill"
                raise row.life.broke("held_until_transfer_ends", detail, block)
            old, first = memory.get(block, _EMPTY), place * size
            slots = [*old.slots] or [UNWRITTEN] * size
            slots[start - first : end - first] = values[start - row.start : end - row.start]
            memory[block] = Block(tuple(slots), old.resets if start > first else resets)

    def _read(self, replica: int, row: Row, group: int, wanted: list[int], resets: int) -> None:
        memory, size = self._memory[replica, "device"], self.ledger.block_size(group)
        for place, start, end in _pieces(self.ledger.first_read(row, group), row.computed, size):
            block = row.tables[group][place]
            if block < 0:
                raise self._wrong(row, group, start, "no block")
            if fault := _compare(memory.get(block, _EMPTY), wanted, start, end, size, resets):
                raise self._wrong(row, group, *fault)

    def _wrong(
        self, row: Row, group: int, position: int, found: str, verb: str = "reads"
    ) -> InvariantError:
        table, place = row.tables[group], position // self.ledger.block_size(group)
        block = table[place] if found != "no block" else None
        of_group = f" of KV group {group}" * (len(self.ledger.groups) > 1)
        detail = f"{verb} position {position}{of_group}, but {FOUND[found]}"
        facts = {"group": group, "position": position, "start": row.start, "found": found}
        return row.life.broke("kv_matches_tokens", detail, block, **facts)

    def check_cached(self, replica: int, snapshot: SchedulerSnapshot) -> None:
        """Every plan that has been made has run, so each key's KV is due."""
        memory = self._memory[replica, "device"]
        for block, key in (snapshot.cached or {}).items():
            held = memory.get(block, _EMPTY)
            if (
                self._verified.get((replica, block)) == (key, held)
                or block in self._loading[replica]
            ):
                continue
            size, end = self.ledger.block_size(key.group), len(key.prefix)
            wanted = _extend([], key.prefix, key.group, key.salt)
            if fault := _compare(held, wanted, (end - 1) // size * size, end, size, held.resets):
                position, found = fault
                detail = f"its key names position {position} of a prefix, but {FOUND[found]}"
                facts = {"group": key.group, "position": position, "found": found}
                raise InvariantError("cached_block_holds_its_key", detail, None, block, **facts)
            self._verified[replica, block] = key, held

    def _copy(self, replica: int, copies: Sequence[Ints]) -> None:
        memory = self._memory[replica, "device"]
        for pairs in copies:
            memory |= {target: memory.get(source, _EMPTY) for source, target in pairs.tolist()}

    def on_handed_over(self, event: events.HandedOver) -> None:
        tables = [[int(block) for block in table] for table in event.handoff.tables]
        self._handoffs[event.handoff.handle] = event.replica, tables

    def on_transfer_started(self, event: events.TransferStarted) -> None:
        replica, transfer = event.replica, event.transfer
        if transfer.direction == "store":
            return
        targets = transfer.blocks.tolist()
        for step in self.ledger.in_flight[replica]:
            for row in step.rows:
                for block in self.ledger.touched(row).intersection(targets):
                    detail = (
                        "has a step in flight that touches a block, and a load begins to fill it"
                    )
                    raise row.life.broke("no_load_under_a_step", detail, block)
        self._loading[replica] |= dict.fromkeys(targets, transfer)
        self._memory[replica, "device"] |= dict.fromkeys(targets, _EMPTY)

    def on_transfer_ended(self, event: events.TransferEnded) -> None:
        replica, transfer = event.replica, event.transfer
        device, tier = self._memory[replica, "device"], self._memory[replica, transfer.tier]
        blocks, places = transfer.blocks.tolist(), transfer.tier_blocks.tolist()
        if transfer.direction == "store":
            if event.ok:
                tier |= {at: device.get(b, _EMPTY) for b, at in zip(blocks, places, strict=True)}
            return
        if transfer.tier == PREFILL:
            source, tables = self._handoffs[transfer.handle]
            groups = [0] * len(blocks) if transfer.groups is None else transfer.groups.tolist()
            tier = self._memory[source, "device"]
            places = [tables[group][at] for group, at in zip(groups, places, strict=True)]
        for block, at in zip(blocks, places, strict=True):
            self._loading[replica].pop(block, None)
            if event.ok:  # a reset empties the device's cache, and no other
                device[block] = Block(tier.get(at, _EMPTY).slots, self._resets[replica])


def _extend(values: list[int], tokens: Sequence[int], group: int, salt: str | None) -> list[int]:
    value = values[-1] if values else hash((group, salt))
    for token in tokens[len(values) :]:
        values.append(value := hash((value, token)))
    return values


def _compare(
    held: Block, wanted: list[int], start: int, end: int, size: int, resets: int
) -> tuple[int, str] | None:
    """The first of these positions, all in one block, that is wrong, and what is there."""
    found = held.slots[start % size : start % size + end - start]
    if found == tuple(wanted[start:end]):
        return None if held.resets == resets else (start, "stale")
    for position, value in enumerate(found, start):
        if value != wanted[position]:
            return position, "unwritten" if value == UNWRITTEN else "other"
    return start, "unwritten"
