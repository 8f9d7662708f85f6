"""KV that leaves the device or comes to it: the tiers below it, and prefill replicas.

Blocks on both sides are held until their transfer has ended, whatever happens to the request.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import count

import numpy as np

from testbed.core.outputs import PREFILL, Transfer
from testbed.core.plan import Ints
from testbed.core.pool import OutOfBlocks, SpanPool
from testbed.core.probe import Probe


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

    A finished sequence is stored in every tier that lacks its blocks.
    """

    def __init__(self, pool: SpanPool, tiers: Mapping[str, SpanPool], probe: Probe) -> None:
        self.pool, self.tiers, self.probe = pool, tiers, probe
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
        size, end, parts, by_tier = self.pool.block_size, hit, [], []
        for name, tier in self.tiers.items():
            start, found = end, tier.lookup(tokens, salt)
            if found > start and (seq := self._open(tier, tokens[: found + 1], salt)) is not None:
                parts.append((name, seq, start, end := found))
            by_tier.append(end - start)
        if not parts:
            return None
        table = self._extend(slot, end - hit)
        load = self.loads[handle] = Load(hit, end, tuple(by_tier))
        for name, seq, start, end in parts:
            places = slice(start // size, end // size)
            sources = self.tiers[name].table(seq)[places]
            transfer = Transfer(handle, "load", name, table[places], sources, start, end)
            self._hold(transfer, transfer.blocks, seq, tokens[:0])
            load.transfers.append(transfer)
        self.probe.count("tier_load")
        return load

    def receive(self, handle: int, slot: int, length: int, hit: int) -> Load:
        """The same for a request whose first `length` tokens have KV on a prefill replica."""
        table, first = self._extend(slot, length - hit), hit // self.pool.block_size
        places = np.arange(first, len(table), dtype=np.int32)
        transfer = Transfer(handle, "load", PREFILL, table[first:], places, hit, length)
        self._hold(transfer, transfer.blocks, -1, places[:0])
        load = self.loads[handle] = Load(hit, length, (), [transfer])
        return load

    def store(self, handle: int, slot: int, tokens: Ints, salt: str | None) -> list[Transfer]:
        """Send down the full blocks of a finished sequence. Its last token has no KV."""
        size, table, transfers = self.pool.block_size, self.pool.table(slot), []
        for name, tier in self.tiers.items():
            # What does not fit is left off the end.
            blocks = min((len(tokens) - 1) // size, tier.num_blocks - tier.usage()[0])
            end = blocks * size
            if blocks < 1 or (seq := self._open(tier, tokens[: end + 1], salt)) is None:
                continue
            first = len(tier.table(seq))
            if first == blocks:
                self._close(tier, seq)
                continue
            tier.extend(*_row(seq, end - first * size))
            targets = tier.table(seq)[first:]
            transfer = Transfer(
                handle, "store", name, table[first:blocks], targets, first * size, end
            )
            # All of the table, or else its first blocks would be evicted before its last.
            self._hold(transfer, table[:blocks], seq, tokens[first * size : end].copy())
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

    def hold_for_handoff(self, handle: int, slot: int) -> Ints:
        table = self._handoffs[handle] = self.pool.table(slot)
        self.pool.hold(table)
        return table

    def release_handoff(self, handle: int) -> None:
        self.pool.release_blocks(self._handoffs.pop(handle))

    def holds_anything(self) -> bool:
        return bool(self._held or self._handoffs or self.loads)

    def _extend(self, slot: int, tokens: int) -> Ints:
        self.pool.extend(*_row(slot, tokens))
        return self.pool.table(slot)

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
