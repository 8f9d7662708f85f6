"""Makes a user's `Pool` into the `SpanPool` that the engine drives, one step at a time."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from testbed.core.errors import InputError
from testbed.core.pool import PRUNE, Int32s, Int64s, OutOfBlocks, Pool, PoolSnapshot, blocks_for
from testbed.core.step import NULL_BLOCK
from testbed.pool.audit import require_fitting_table, require_known_blocks

_METHODS = [name for name in vars(Pool) if not name.startswith("_")]


def require_pool(factory: Callable[[int, int], Pool], num_blocks: int, block_size: int) -> Pool:
    """A new pool from a user's class, or an `InputError` that says what is wrong with the class."""
    name = getattr(factory, "__name__", repr(factory))
    try:
        pool = factory(num_blocks, block_size)
    except InputError:
        raise
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"
        raise InputError(f"{name}({num_blocks}, {block_size}) made no pool: {cause}") from error
    if missing := [method for method in _METHODS if not hasattr(pool, method)]:
        raise InputError(f"{name} is no pool: it lacks {', '.join(missing)}")
    return pool


class PluginPool:
    """Keeps a flat copy of the tables for the models, which on a GPU is uploaded as it changes."""

    def __init__(
        self,
        factory: Callable[[int, int], Pool],
        num_blocks: int,
        block_size: int,
        prefix_cache: bool,
    ) -> None:
        self.num_blocks, self.block_size, self._prefix_cache = num_blocks, block_size, prefix_cache
        self._pool: Any = require_pool(factory, num_blocks, block_size)
        self._tables: dict[int, Int32s] = {}
        self._lengths: dict[int, int] = {}
        self._inserted: dict[int, int] = {}
        self._has_windows = False
        self._reserved = False  # the next `extend_span` has been carried out already
        self._flat: tuple[Int32s, Int64s] | None = None
        self._snapshot: PoolSnapshot | None = None  # kept while it gives the right counts

    @property
    def tables(self) -> Int32s:
        return self._flatten()[0]

    @property
    def starts(self) -> Int64s:
        return self._flatten()[1]

    def lookup(self, tokens: Int32s, salt: str | None = None) -> int:
        """A `Pool` need not be able to look without taking; a router then sees no hits."""
        return self._pool.lookup(tokens, salt) if hasattr(self._pool, "lookup") else 0

    def match(self, seq: int, tokens: Int32s, salt: str | None = None) -> int:
        hit = int(self._pool.match(seq, tokens, salt))
        self._lengths[seq] = self._inserted[seq] = hit
        self._changed([seq])
        return hit

    def admit(self, seq: int, tokens: Int32s, salt: str | None, budget: int, spare: int = 0) -> int:
        if spare:  # as if nothing hit, which errs on the side of waiting
            short = (
                self.usage()[0] + blocks_for(len(tokens), self.block_size) + spare - self.num_blocks
            )
            if short > 0:
                raise OutOfBlocks(short)
        hit = self.match(seq, tokens, salt)
        chunk = tokens[hit : hit + budget]
        seqs, counts = np.array([[seq], [len(chunk)]], np.int32)
        self.extend(seqs, counts)
        self.insert(seqs, counts, chunk)
        return hit

    def extend(self, seqs: Int32s, counts: Int32s) -> None:
        self._pool.extend(seqs, counts)
        for seq, count in zip(seqs.tolist(), counts.tolist(), strict=True):
            self._lengths[seq] = self._lengths.get(seq, 0) + count
            self._inserted.setdefault(seq, 0)
            table = self._tables.get(seq)
            if table is None or len(table) != blocks_for(self._lengths[seq], self.block_size):
                self._changed([seq])

    def extend_span(
        self, seqs: Int32s, counts: Int32s, steps: int, usage: Int64s, grown: Any = None
    ) -> int:
        if not self._reserved:
            self.extend(seqs, counts)
        usage[0], self._reserved = self.usage(), False
        return 1

    def reserve(
        self, seqs: Int32s, counts: Int32s, steps: int, usage: Int64s, grown: Any = None
    ) -> int:
        """A `Pool` cannot look ahead. But the first step always runs, so it is taken at once."""
        self.extend_span(seqs, counts, 1, usage)
        self._reserved = True
        return 1

    def insert(self, seqs: Int32s, counts: Int32s, tokens: Int32s) -> None:
        if self._prefix_cache:
            self._pool.insert(seqs, counts, tokens)
        for seq, count in zip(seqs.tolist(), counts.tolist(), strict=True):
            self._inserted[seq] += count

    def insert_tokens(
        self,
        seqs: Int32s,
        tokens: Int32s,
        starts: Int64s,
        steps: int,
        limits: Int64s,
        grown: Any = None,
    ) -> None:
        ends = {seq: min(self._lengths[seq], limits[seq]) for seq in seqs.tolist()}
        if rows := [tokens[starts[seq] :][self._inserted[seq] : end] for seq, end in ends.items()]:
            self.insert(seqs, np.array([len(row) for row in rows], np.int32), np.concatenate(rows))

    def require(self, feature: str, *methods: str) -> None:
        """Refuse a feature that needs optional methods which the pool lacks."""
        if missing := [method for method in methods if not hasattr(self._pool, method)]:
            name = type(self._pool).__name__
            raise InputError(
                f"{feature} needs a pool with {', '.join(missing)}, which {name} lacks"
            )

    def truncate(self, seqs: Int32s, lengths: Int32s) -> None:
        self._pool.truncate(seqs, lengths)
        self._lengths.update(zip(seqs.tolist(), lengths.tolist(), strict=True))
        self._changed(seqs.tolist())

    def lookup_window(self, tokens: Int32s, salt: str | None, window: int) -> int:
        return int(self._pool.lookup_window(tokens, salt, window))

    def match_window(self, seq: int, tokens: Int32s, salt: str | None, window: int) -> int:
        hit = int(self._pool.match_window(seq, tokens, salt, window))
        self._lengths[seq] = self._inserted[seq] = hit
        self._has_windows = True
        self._changed([seq])
        return hit

    def slide(self, seqs: Int32s, positions: Int32s) -> None:
        self._pool.slide(seqs, positions)
        self._changed(seqs.tolist())

    def slide_span(self, seqs: Int32s, positions: Int32s, steps: int, usage: Int64s) -> None:
        self.slide(seqs, positions)

    def steps_while_shared(self, seqs: Int32s, positions: Int32s, steps: int) -> int:
        return 1

    def hits_in_use(self, tokens: Int32s, salt: str | None, window: int) -> int:
        """A `Pool` does not say, so admission errs on the side of waiting."""
        return 0

    def reparent(self, seqs: Int32s, parents: Int32s) -> Int32s:
        copies = np.array(self._pool.reparent(seqs, parents), np.int32).reshape(-1, 2)
        require_known_blocks(copies, self.num_blocks, "reparent()")
        self._inherit(dict(zip(seqs.tolist(), parents.tolist(), strict=True)))
        return copies

    def release(self, seqs: Int32s) -> None:
        self._pool.release(seqs)
        self._inherit(dict.fromkeys(seqs.tolist(), PRUNE))

    def hold(self, blocks: Int32s) -> None:
        self._pool.hold(blocks)
        self._snapshot = None

    def release_blocks(self, blocks: Int32s) -> None:
        self._pool.release_blocks(blocks)
        self._snapshot = None

    def table(self, seq: int) -> Int32s:
        return np.array(self._pool.table(seq), np.int32)

    def snapshot(self) -> PoolSnapshot:
        self._snapshot = self._pool.snapshot()
        return self._snapshot

    def usage(self) -> tuple[int, int, int]:
        if hasattr(self._pool, "usage"):
            return self._pool.usage()
        snapshot = self._snapshot or self.snapshot()
        free = np.asarray(snapshot.free_order, np.int64)
        cached = int(np.asarray(snapshot.keyed)[free].sum())
        return self.num_blocks - len(free), cached, len(free) - cached

    def shared_blocks(self) -> int:
        return int((np.asarray((self._snapshot or self.snapshot()).refcounts) > 1).sum())

    def _inherit(self, parents: dict[int, int]) -> None:
        living = {seq: parent for seq, parent in parents.items() if parent != PRUNE}
        for field in (self._lengths, self._inserted):
            field.update({seq: field[parent] for seq, parent in living.items()})
        for seq in parents.keys() - living.keys():
            del self._lengths[seq], self._inserted[seq], self._tables[seq]
        self._changed(list(living))

    def _changed(self, seqs: list[int]) -> None:
        """Read tables again. Kernels check no index, so a wrong table must stop here."""
        self._flat = self._snapshot = None
        for seq in seqs:
            self._tables[seq] = table = self.table(seq)
            real = table[table != NULL_BLOCK] if self._has_windows else table
            require_known_blocks(real, self.num_blocks, f"table({seq})")
            require_fitting_table(seq, len(table), self._lengths[seq], self.block_size)

    def _flatten(self) -> tuple[Int32s, Int64s]:
        if self._flat is None:
            starts = np.zeros(max(self._tables, default=0) + 1, np.int64)
            starts[list(self._tables)] = np.cumsum([0, *map(len, self._tables.values())])[:-1]
            self._flat = np.concatenate([*self._tables.values(), np.zeros(1, np.int32)]), starts
        return self._flat
