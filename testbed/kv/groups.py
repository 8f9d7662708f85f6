"""KV groups: layers with full attention and with sliding windows, which draw on one pool."""

from __future__ import annotations

import json
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from testbed.core.pool import ONE_A_STEP, PRUNE, Int32s, Int64s, OutOfBlocks, SpanPool, blocks_for
from testbed.core.step import KVGroup

_ENDLESS_WINDOW = 2**31 - 1


def most_blocks(groups: Sequence[KVGroup], block_size: int, tokens_in_flight: int) -> list[int]:
    """By group. A window holds the tokens in flight too, and may begin anywhere in a block."""
    return [
        blocks_for(group.window - 1 + tokens_in_flight, block_size) + 1 if group.window else 2**31
        for group in groups
    ]


def blocks_needed(tokens: int, block_size: int, most_by_group: Sequence[int]) -> int:
    """The most that a sequence holds at once while it computes so many tokens."""
    return sum(min(blocks_for(tokens, block_size), most) for most in most_by_group)


class KVGroups:
    """Stands where a `SpanPool` would, and gives each slot a table in every group.

    Group g of a slot is the pool's sequence `slot * len(groups) + g`, under a salt of its own.
    """

    def __init__(
        self, pool: SpanPool, groups: Sequence[KVGroup], slots: int, tokens_in_flight: int
    ) -> None:
        self.pool, self.windows = pool, [group.window for group in groups]
        self.num_blocks, self.block_size, self.count = pool.num_blocks, pool.block_size, len(groups)
        # What names no sequence is the pool's own.
        self.usage, self.shared_blocks = pool.usage, pool.shared_blocks
        self.hold, self.release_blocks = pool.hold, pool.release_blocks
        self.snapshot, self.device = pool.snapshot, getattr(pool, "device", None)
        self._most_blocks = most_blocks(groups, self.block_size, tokens_in_flight)
        self._tokens_in_flight, self._spare_seq = tokens_in_flight, slots * self.count
        self._seqs_of = np.arange(slots * self.count, dtype=np.int32).reshape(slots, -1)
        self._slot_of = np.arange(slots).repeat(self.count)  # `take` is quicker than `repeat`
        self._by_window = sorted(enumerate(self.windows), key=lambda group: group[1])

    @property
    def tables(self) -> Int32s:
        return self.pool.tables

    @property
    def starts(self) -> Int64s:
        return self.pool.starts

    def blocks_needed(self, tokens: int) -> int:
        return blocks_needed(tokens, self.block_size, self._most_blocks)

    def lookup(self, tokens: Int32s, salt: str | None = None) -> int:
        """The longest prefix for which every group has what the next token reads."""
        hit, before = len(tokens), -1
        while hit and hit != before:  # a shorter prefix has another window, which may be missing
            before = hit
            for group, window in self._by_window:
                arguments = tokens[: hit + 1], _salt(salt, group)
                hit = (
                    self.pool.lookup_window(*arguments, window)
                    if window
                    else self.pool.lookup(*arguments)
                )
        return hit

    def match(
        self, slot: int, tokens: Int32s, salt: str | None, chunk: int = 0, spare: int = 0
    ) -> int:
        """Refused unless the whole sequence would fit, and so would `chunk` tokens past its hit."""
        pool, size, hit = self.pool, self.block_size, self.lookup(tokens, salt)
        prefix, end = tokens[: hit + 1], blocks_for(min(hit + chunk, len(tokens)), size)
        short = spare + pool.usage()[0] - self.num_blocks
        for group, window in enumerate(self.windows):
            behind = max(hit + 1 - window, 0) // size if window else 0
            whole = min(blocks_for(len(tokens), size) - behind, self._most_blocks[group])
            short += max(whole, end - behind)
            if hit and (chunk or not window):  # a load moves the window off its hits at once
                short -= pool.hits_in_use(prefix, _salt(salt, group), window)
        if short > 0:
            raise OutOfBlocks(short)
        for group, window in enumerate(self.windows):
            arguments = slot * self.count + group, prefix, _salt(salt, group)
            pool.match_window(*arguments, window) if window else pool.match(*arguments)
        return hit

    def admit(
        self, slot: int, tokens: Int32s, salt: str | None, budget: int, spare: int = 0
    ) -> int:
        hit = self.match(slot, tokens, salt, budget, spare)
        chunk = tokens[hit : hit + budget]
        slots, counts = np.array([[slot], [len(chunk)]], np.int32)
        self.extend(slots, counts)
        self.insert(slots, counts, chunk)
        return hit

    def extend(self, slots: Int32s, counts: Int32s) -> None:
        self.pool.extend(self._seqs(slots), counts.repeat(self.count))

    def extend_span(
        self, slots: Int32s, counts: Int32s, steps: int, usage: Int64s, grown: Int32s = ONE_A_STEP
    ) -> int:
        return self.pool.extend_span(self._seqs(slots), counts.repeat(self.count), steps, usage)

    def reserve(
        self, slots: Int32s, counts: Int32s, steps: int, usage: Int64s, grown: Int32s = ONE_A_STEP
    ) -> int:
        return self.pool.reserve(self._seqs(slots), counts.repeat(self.count), steps, usage)

    def insert(self, slots: Int32s, counts: Int32s, tokens: Int32s) -> None:
        for group in range(self.count):
            self.pool.insert(slots * self.count + group, counts, tokens)

    def insert_tokens(
        self,
        slots: Int32s,
        tokens: Int32s,
        starts: Int64s,
        steps: int,
        limits: Int64s,
        grown: Int32s = ONE_A_STEP,
    ) -> None:
        starts, limits = starts.take(self._slot_of), limits.take(self._slot_of)
        self.pool.insert_tokens(self._seqs(slots), tokens, starts, steps, limits)

    def truncate(self, slots: Int32s, lengths: Int32s) -> None:
        self.pool.truncate(self._seqs(slots), lengths.repeat(self.count))

    def slide(self, slots: Int32s, positions: Int32s) -> None:
        self.pool.slide(self._seqs(slots), positions.repeat(self.count))

    def slide_span(self, slots: Int32s, positions: Int32s, steps: int, usage: Int64s) -> None:
        self.pool.slide_span(self._seqs(slots), positions.repeat(self.count), steps, usage)

    def steps_while_shared(self, slots: Int32s, positions: Int32s, steps: int) -> int:
        return self.pool.steps_while_shared(self._seqs(slots), positions.repeat(self.count), steps)

    def reparent(self, slots: Int32s, parents: Int32s) -> Int32s:
        sources = np.where(parents.repeat(self.count) == PRUNE, PRUNE, self._seqs(parents))
        return self.pool.reparent(self._seqs(slots), sources.astype(np.int32))

    def release(self, slots: Int32s) -> None:
        self.pool.release(self._seqs(slots))

    def tables_of(self, slot: int) -> list[Int32s]:
        return [self.pool.table(seq) for seq in self._seqs_of[slot].tolist()]

    def extend_for_load(self, slot: int, start: int, end: int) -> None:
        """Extend from `start` to `end` tokens, and keep of each window what the next one reads."""
        for first in range(start, end, self._tokens_in_flight):
            last = min(first + self._tokens_in_flight, end)
            slots, counts, positions = np.array([[slot], [last - first], [last]], np.int32)
            self.extend(slots, counts)
            self.slide(slots, positions)

    def whole_tables(self, slot: int, tokens: Int32s, salt: str | None) -> list[Int32s]:
        """A slot's tables with the blocks behind its windows, as far as those are all cached."""
        tables, spare = self.tables_of(slot), np.array([self._spare_seq], np.int32)
        for group, window in enumerate(self.windows):
            if window:
                self.pool.match_window(self._spare_seq, tokens, _salt(salt, group), _ENDLESS_WINDOW)
                tables[group] = self.pool.table(self._spare_seq)
                self.pool.release(spare)
        return tables

    def _seqs(self, slots: Int32s) -> Int32s:
        return self._seqs_of.take(slots, 0).ravel()


@lru_cache(maxsize=1024)
def _salt(salt: str | None, group: int) -> str:
    return json.dumps([group, salt])


def group_and_salt(pool_salt: str) -> tuple[int, str | None]:
    """What a salt that the pool was given stands for."""
    group, salt = json.loads(pool_salt)
    return group, salt
