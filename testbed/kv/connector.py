"""KV that leaves the device or comes to it: the tiers below it, and prefill replicas.

Blocks on both sides are held until their transfer has ended, whatever happens to the request.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import count
from typing import Literal

import numpy as np

from testbed.core.outputs import PREFILL, Transfer
from testbed.core.plan import Ints
from testbed.core.pool import OutOfBlocks, SpanPool, blocks_for
from testbed.core.probe import Probe
from testbed.core.step import NULL_BLOCK
from testbed.kv.groups import KVGroups


@dataclass(slots=True, eq=False)
class Load:
    """The transfers that fill one table, from position `start` to `end - 1`."""

    start: int
    end: int
    by_tier: tuple[int, ...]  # the tokens that each tier gives
    transfers: list[Transfer] = field(default_factory=list)  # those under way
    failed: bool = False


class KVConnector:
    """A tier is indexed by a pool of its own, so it evicts as the device does.

    A sequence that leaves the batch is stored in every tier that lacks its blocks. With KV groups,
    one block of a tier's pool stands for one in each group, which lie side by side in the tier.
    """

    def __init__(self, pool: SpanPool, tiers: Mapping[str, SpanPool], probe: Probe) -> None:
        self.pool, self.tiers, self.probe = pool, tiers, probe
        self._groups = pool if isinstance(pool, KVGroups) else None
        self.loads: dict[int, Load] = {}  # by handle
        self.stores = 0  # under way
        self._held: dict[Transfer, tuple[Ints, int, Ints]] = {}  # blocks, tier's table, its tokens
        self._spare_seqs: list[int] = []  # names for tables in the tiers' pools
        self._new_seqs = count()
        self._handoffs: dict[int, Ints] = {}  # by handle: the blocks held for a decode replica

    def matched_tokens(self, tokens: Ints, salt: str | None) -> int:
        """The longest prefix that any tier holds."""
        return max(tier.lookup(tokens, salt) for tier in self.tiers.values())

    def load(self, handle: int, slot: int, tokens: Ints, salt: str | None, hit: int) -> Load | None:
        """Extend a table that has its `hit` by what the tiers add to it, the nearest first."""
        end, parts, by_tier = hit, [], []
        for name, tier in self.tiers.items():
            start, found = end, tier.lookup(tokens, salt)
            if found > start and (seq := self._open(tier, tokens[: found + 1], salt)) is not None:
                parts.append((name, seq, start, end := found))
            by_tier.append(end - start)
        if not parts:
            return None
        tables = self._extend(slot, hit, end)
        load = self.loads[handle] = Load(hit, end, tuple(by_tier))
        for name, seq, start, end in parts:
            transfer = self._transfer(handle, "load", name, tables, seq, start, end)
            self._hold(transfer, transfer.blocks, seq, tokens[:0])
            load.transfers.append(transfer)
        self.probe.count("tier_load")
        return load

    def receive(self, handle: int, slot: int, length: int, hit: int) -> Load:
        """The same for a request whose first `length` tokens have KV on a prefill replica."""
        tables = self._extend(slot, hit, length)
        transfer = self._transfer(handle, "load", PREFILL, tables, -1, hit, length)
        self._hold(transfer, transfer.blocks, -1, transfer.blocks[:0])
        load = self.loads[handle] = Load(hit, length, (), [transfer])
        return load

    def store(self, handle: int, slot: int, tokens: Ints, salt: str | None) -> list[Transfer]:
        """Send down the full blocks of a sequence, whose last token has no KV."""
        size, groups, transfers = self.pool.block_size, self._groups, []
        tables = groups.whole_tables(slot, tokens, salt) if groups else [self.pool.table(slot)]
        whole = min((len(tokens) - 1) // size, *map(len, tables))
        for name, tier in self.tiers.items():
            # What does not fit is left off the end.
            blocks = min(whole, tier.num_blocks - tier.usage()[0])
            end = blocks * size
            if blocks < 1 or (seq := self._open(tier, tokens[: end + 1], salt)) is None:
                continue
            first = len(tier.table(seq))
            if first == blocks:
                self._close(tier, seq)
                continue
            tier.extend(*_row(seq, end - first * size))
            transfer = self._transfer(handle, "store", name, tables, seq, first * size, end)
            # All of the table, or else its first blocks would be evicted before its last.
            held = np.concatenate([table[:blocks] for table in tables])
            self._hold(transfer, held, seq, tokens[first * size : end].copy())
            transfers.append(transfer)
            self.stores += 1
            self.probe.count("tier_store")
        return transfers

    def transfer_done(self, transfer: Transfer, ok: bool) -> Load | None:
        """Returns the load that this completes, if any."""
        blocks, seq, tokens = self._held.pop(transfer)
        self.pool.release_blocks(blocks)
        if tier := self.tiers.get(transfer.tier):
            if ok and len(tokens):
                tier.insert(*_row(seq, len(tokens)), tokens)
            self._close(tier, seq)
        if transfer.direction == "store":
            self.stores -= 1
            return None
        load = self.loads[transfer.handle]
        load.transfers.remove(transfer)
        load.failed |= not ok
        return None if load.transfers else self.loads.pop(transfer.handle)

    def hold_for_handoff(self, handle: int, slot: int) -> list[Ints]:
        tables = self._tables(slot)
        blocks = np.concatenate(tables)
        self._handoffs[handle] = blocks[blocks != NULL_BLOCK]
        self.pool.hold(self._handoffs[handle])
        return tables

    def release_handoff(self, handle: int) -> None:
        self.pool.release_blocks(self._handoffs.pop(handle))

    def holds_anything(self) -> bool:
        return bool(self._held or self._handoffs or self.loads)

    def _tables(self, slot: int) -> list[Ints]:
        return self._groups.tables_of(slot) if self._groups else [self.pool.table(slot)]

    def _extend(self, slot: int, start: int, end: int) -> list[Ints]:
        if self._groups:
            self._groups.extend_for_load(slot, start, end)
        else:
            self.pool.extend(*_row(slot, end - start))
        return self._tables(slot)

    def _transfer(
        self,
        handle: int,
        direction: Literal["load", "store"],
        tier: str,
        tables: list[Ints],
        seq: int,
        start: int,
        end: int,
    ) -> Transfer:
        """Of the blocks for these positions that are not null. `seq` is the tier's table."""
        size, first = self.pool.block_size, start // self.pool.block_size
        if tier != PREFILL and not self._groups:  # the usual case, and quick
            blocks, places = tables[0][first : end // size], self.tiers[tier].table(seq)[first:]
            return Transfer(handle, direction, tier, blocks, places[: len(blocks)], start, end)
        blocks = np.stack([table[first : blocks_for(end, size)] for table in tables])
        groups, places = (part.astype(np.int32) for part in np.nonzero(blocks != NULL_BLOCK))
        blocks, places = blocks[groups, places], places + first
        tokens = int(np.minimum(end - places * size, size).sum())
        if tier != PREFILL:
            places = self.tiers[tier].table(seq)[places] * len(tables) + groups
        return Transfer(handle, direction, tier, blocks, places, start, end, groups, tokens=tokens)

    def _hold(self, transfer: Transfer, blocks: Ints, seq: int, tokens: Ints) -> None:
        self.pool.hold(blocks)
        self._held[transfer] = blocks, seq, tokens

    def _open(self, tier: SpanPool, tokens: Ints, salt: str | None) -> int | None:
        """A table in the tier's pool with the blocks that begin `tokens`, unless it is full.

        The last token is there only because a match never hits it, and needs no block.
        """
        seq = self._spare_seqs.pop() if self._spare_seqs else next(self._new_seqs)
        try:
            tier.admit(seq, tokens, salt, budget=0, spare=-1)
        except OutOfBlocks:
            self._spare_seqs.append(seq)
            return None
        return seq

    def _close(self, tier: SpanPool, seq: int) -> None:
        tier.release(np.array([seq], np.int32))
        self._spare_seqs.append(seq)


def _row(seq: int, tokens: int) -> tuple[Ints, Ints]:
    return np.array([seq], np.int32), np.array([tokens], np.int32)
