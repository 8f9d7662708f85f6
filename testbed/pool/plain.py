"""The pool's rules in plain Python: the model that tests compare with, and a start for your own."""

from __future__ import annotations

from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any

import numpy as np

from testbed.core.pool import PRUNE, Int32s, OutOfBlocks, PoolSnapshot
from testbed.core.step import NULL_BLOCK


@dataclass(frozen=True)
class _Sequence:
    table: tuple[int, ...] = ()
    length: int = 0
    salt: str | None = None
    tokens: tuple[int, ...] = ()
    window: int = 0


class PlainBlocks:
    """Refcounts, the free order and keys. A key is the whole prefix itself, so none can collide."""

    def __init__(self, num_blocks: int, block_size: int) -> None:
        self.block_size = block_size
        self.refcounts = [0] * num_blocks
        self.free = OrderedDict.fromkeys(range(num_blocks))
        self.key_of: dict[int, Any] = {}
        self.blocks_of: dict[Any, list[int]] = {}  # oldest first

    def refcount(self, block: int) -> int:
        return self.refcounts[block]

    def has_key(self, block: int) -> bool:
        return block in self.key_of

    def free_count(self) -> int:
        return len(self.free)

    def free_order(self) -> list[int]:
        return list(self.free)

    def keys(self, tokens: Sequence[int], salt: str | None) -> Iterator[Any]:
        """The key of each full block."""
        for end in range(self.block_size, len(tokens) + 1, self.block_size):
            yield salt, tuple(tokens[:end])

    def find(self, key: Any) -> int | None:
        return self.blocks_of[key][0] if key in self.blocks_of else None

    def set_key(self, block: int, key: Any) -> None:
        self.key_of[block] = key
        self.blocks_of.setdefault(key, []).append(block)

    def take(self, count: int) -> list[int]:
        blocks = [self.free.popitem(last=False)[0] for _ in range(count)]
        for block in blocks:
            self.refcounts[block] = 1
            if (key := self.key_of.pop(block, None)) is not None:
                self.blocks_of[key].remove(block)
                if not self.blocks_of[key]:
                    del self.blocks_of[key]
        return blocks

    def reference(self, blocks: Sequence[int]) -> None:
        for block in blocks:
            self.free.pop(block, None)
            self.refcounts[block] += 1

    def drop(self, blocks: Sequence[int]) -> None:
        blank = []
        for block in reversed(blocks):
            self.refcounts[block] -= 1
            if self.refcounts[block] == 0:
                self.free[block] = None
                if block not in self.key_of:
                    blank.append(block)
        for block in reversed(blank):
            self.free.move_to_end(block, last=False)


class PlainPool:
    """A `Pool` with the default policy: tables and holds, over an allocator of single blocks.

    To check an allocator of your own, subclass this with another `allocator`.
    """

    allocator: Callable[[int, int], Any] = PlainBlocks

    def __init__(self, num_blocks: int, block_size: int) -> None:
        self.num_blocks, self.block_size = num_blocks, block_size
        self.blocks = type(self).allocator(num_blocks, block_size)
        self.holds = [0] * num_blocks
        self.seqs: dict[int, _Sequence] = {}

    def lookup(self, tokens: Int32s, salt: str | None = None) -> int:
        return len(self._hits(tokens.tolist(), salt)) * self.block_size

    def match(self, seq: int, tokens: Int32s, salt: str | None = None) -> int:
        if seq in self.seqs:
            raise ValueError(f"sequence {seq} is already open")
        hits = self._hits(tokens.tolist(), salt)
        self._require(
            self._blocks_for(len(tokens)) - sum(self.blocks.refcount(b) > 0 for b in hits)
        )
        self.blocks.reference(hits)
        length = len(hits) * self.block_size
        self.seqs[seq] = _Sequence(tuple(hits), length, salt, tuple(tokens[:length].tolist()))
        return length

    def lookup_window(self, tokens: Int32s, salt: str | None, window: int) -> int:
        return len(self._window_hits(tokens.tolist(), salt, window)) * self.block_size

    def match_window(self, seq: int, tokens: Int32s, salt: str | None, window: int) -> int:
        if seq in self.seqs:
            raise ValueError(f"sequence {seq} is already open")
        hits = self._window_hits(tokens.tolist(), salt, window)
        self.blocks.reference(_real(hits))
        named = tuple(tokens[: len(hits) * self.block_size].tolist())
        self.seqs[seq] = _Sequence(tuple(hits), len(named), _window_salt(salt), named, window)
        return len(named)

    def slide(self, seqs: Int32s, positions: Int32s) -> None:
        rows = _rows(seqs, positions)
        if not all(0 <= position <= self._open(seq).length for seq, position in rows.items()):
            raise ValueError("a position lies outside its sequence")
        for seq, position in rows.items():
            old = self.seqs[seq]
            behind = max(position + 1 - old.window, 0) // self.block_size if old.window else 0
            self.blocks.drop(_real(old.table[:behind]))
            self.seqs[seq] = replace(old, table=(NULL_BLOCK,) * behind + old.table[behind:])

    def truncate(self, seqs: Int32s, lengths: Int32s) -> None:
        rows = _rows(seqs, lengths)
        for seq, length in rows.items():
            old, (full, rest) = self._open(seq), divmod(length, self.block_size)
            if not len(old.tokens) <= length <= old.length or (
                rest and not self._is_private(old.table[full])
            ):
                raise ValueError(f"sequence {seq} cannot be truncated to {length}")
        for seq, length in rows.items():
            old, kept = self.seqs[seq], self._blocks_for(length)
            self.blocks.drop(_real(old.table[kept:]))
            self.seqs[seq] = replace(old, table=old.table[:kept], length=length)

    def extend(self, seqs: Int32s, counts: Int32s) -> None:
        rows = _rows(seqs, counts)
        old = {seq: self.seqs.get(seq, _Sequence()) for seq in rows}
        needs = {s: self._blocks_for(old[s].length + rows[s]) - len(old[s].table) for s in rows}
        self._require(sum(needs.values()))
        for seq, count in rows.items():
            table = (*old[seq].table, *self.blocks.take(needs[seq]))
            self.seqs[seq] = replace(old[seq], table=table, length=old[seq].length + count)

    def insert(self, seqs: Int32s, counts: Int32s, tokens: Int32s) -> None:
        size, done = self.block_size, 0
        for seq, count in _rows(seqs, counts).items():
            old = self._open(seq)
            known = (*old.tokens, *tokens[done : done + count].tolist())
            self.seqs[seq], done = replace(old, tokens=known), done + count
            if len(known) // size > len(old.tokens) // size:
                for block, key in zip(old.table, self.blocks.keys(known, old.salt), strict=False):
                    if block != NULL_BLOCK and not self.blocks.has_key(block):
                        self.blocks.set_key(block, key)

    def reparent(self, seqs: Int32s, parents: Int32s) -> Int32s:
        rows = _rows(seqs, parents)
        old = {seq: self.seqs[seq] for seq in rows if seq in self.seqs}
        for seq, parent in rows.items():
            self._open(seq if parent == PRUNE else parent)
        new = {seq: self.seqs[parent] for seq, parent in rows.items() if parent != PRUNE}
        heirs = {parent: parent for parent in rows.values() if rows.get(parent, parent) == parent}
        copying = [
            seq
            for seq, child in new.items()
            if heirs.setdefault(rows[seq], seq) != seq and child.length % self.block_size
        ]
        gained = [
            b
            for s, child in new.items()
            for b in _real(child.table[: -1 if s in copying else None])
        ]
        change = Counter(gained)
        change.subtract(block for before in old.values() for block in _real(before.table))
        dying = sum(self.blocks.refcount(block) + count == 0 for block, count in change.items())
        self._require(len(copying) - dying)
        self.blocks.reference(gained)
        for seq in old:
            self.blocks.drop(_real(self.seqs.pop(seq).table))
        copies = []
        for seq, target in zip(copying, self.blocks.take(len(copying)), strict=True):
            copies.append((new[seq].table[-1], target))
            new[seq] = replace(new[seq], table=(*new[seq].table[:-1], target))
        self.seqs.update(new)
        return np.array(copies, np.int32).reshape(-1, 2)

    def release(self, seqs: Int32s) -> None:
        self.reparent(seqs, np.full(len(seqs), PRUNE, np.int32))

    def allocate(self, count: int) -> Int32s:
        self._require(count)
        blocks = self.blocks.take(count)
        for block in blocks:
            self.holds[block] = 1
        return np.array(blocks, np.int32)

    def hold(self, blocks: Int32s) -> None:
        for block in blocks.tolist():
            known = 0 <= block < self.num_blocks
            if not (known and (self.blocks.refcount(block) or self.blocks.has_key(block))):
                raise ValueError(f"block {block} is neither in use nor cached")
        self.blocks.reference(blocks.tolist())
        for block in blocks.tolist():
            self.holds[block] += 1

    def release_blocks(self, blocks: Int32s) -> None:
        for block, count in Counter(blocks.tolist()).items():
            if not 0 <= block < self.num_blocks or self.holds[block] < count:
                raise ValueError(f"block {block} is released more often than it is held")
        for block in blocks.tolist():
            self.holds[block] -= 1
        self.blocks.drop(blocks.tolist())

    def table(self, seq: int) -> Int32s:
        return np.array(self._open(seq).table, np.int32)

    def snapshot(self) -> PoolSnapshot:
        return PoolSnapshot(
            refcounts=np.array([self.blocks.refcount(b) for b in range(self.num_blocks)], np.int32),
            holds=np.array(self.holds, np.int32),
            keyed=np.array([self.blocks.has_key(b) for b in range(self.num_blocks)]),
            free_order=np.array(self.blocks.free_order(), np.int32),
            tables={seq: list(state.table) for seq, state in self.seqs.items()},
            lengths={seq: state.length for seq, state in self.seqs.items()},
        )

    def _open(self, seq: int) -> _Sequence:
        if seq not in self.seqs:
            raise ValueError(f"sequence {seq} is not open")
        return self.seqs[seq]

    def _blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.block_size)

    def _require(self, blocks: int) -> None:
        if blocks > self.blocks.free_count():
            raise OutOfBlocks(blocks - self.blocks.free_count())

    def _hits(self, tokens: list[int], salt: str | None) -> list[int]:
        found = map(self.blocks.find, self.blocks.keys(tokens[:-1], salt))
        return list(takewhile(lambda block: block is not None, found))

    def _window_hits(self, tokens: list[int], salt: str | None, window: int) -> list[int]:
        found = [self.blocks.find(key) for key in self.blocks.keys(tokens[:-1], _window_salt(salt))]
        for end in range(len(found), 0, -1):
            behind = max(end * self.block_size + 1 - window, 0) // self.block_size
            if None not in found[min(behind, end - 1) : end]:
                return [NULL_BLOCK] * behind + found[behind:end]
        return []

    def _is_private(self, block: int) -> bool:
        real = block != NULL_BLOCK and not self.blocks.has_key(block)
        return real and self.blocks.refcount(block) == 1 + self.holds[block]


def _real(table: Sequence[int]) -> list[int]:
    return [block for block in table if block != NULL_BLOCK]


def _window_salt(salt: str | None) -> str:
    return f"\0window {salt!r}"


def _rows(seqs: Int32s, values: Int32s) -> dict[int, int]:
    rows = dict(zip(seqs.tolist(), values.tolist(), strict=True))
    if len(rows) != len(seqs):
        raise ValueError("a sequence is listed twice")
    return rows
