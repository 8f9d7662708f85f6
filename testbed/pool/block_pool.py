"""`testbed.BlockPool`: the pool with named sequences and checked input."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from testbed import backends
from testbed.core.arguments import bounded_int
from testbed.core.pool import PRUNE, Int32s, OutOfBlocks, PoolSnapshot
from testbed.pool.audit import audit
from testbed.pool.factory import create_pool, policy_for

Name = int | str
_INT32_MAX = 2**31 - 1
_MAX_BLOCKS = 2**26


class BlockPool:
    """A refcounted pool of `num_blocks` KV blocks of `block_size` tokens, with a prefix cache.

    You name each sequence, with a string or an integer from 0, and wherever a method takes
    sequences, one name will do. Every update is all or nothing: it raises `OutOfBlocks`, whose
    `short` says how many blocks were missing, or `ValueError` or `TypeError`, before any change.

    `eviction` is "lru", "lfu" or an `EvictionPolicy`. A small `hash_bits` makes keys collide,
    which slows the cache and changes no result.
    """

    def __init__(
        self,
        num_blocks: int,
        block_size: int = 16,
        backend: str = "cpu",
        *,
        prefix_cache: bool = True,
        eviction: Any = "lru",
        hash_bits: int = 64,
    ) -> None:
        self.num_blocks = bounded_int("num_blocks", num_blocks, 1, _MAX_BLOCKS)
        self.block_size = bounded_int("block_size", block_size, 1, _INT32_MAX // self.num_blocks)
        sizes = (self.num_blocks, self.block_size)
        hash_bits, policy = bounded_int("hash_bits", hash_bits, 0, 64), policy_for(eviction)
        self.backend = backends.resolve(backend)
        self._pool: Any
        if self.backend == "cpu" or policy is not None:  # a policy runs on the host
            eviction = "lru" if policy is None else policy
            self._pool = create_pool(
                *sizes, self.backend, prefix_cache, eviction, hash_bits=hash_bits
            )
        else:
            from testbed.backends.gpu_pool import GpuPool

            self._pool = GpuPool(
                *sizes, prefix_cache, hash_bits, gpu=backends.get_gpu(self.backend)
            )
        self._slots: dict[Name, int] = {}
        self._spare_slots: list[int] = []

    def __repr__(self) -> str:
        used, cached, free = self.usage()
        return (
            f"<BlockPool on {self.backend}: {len(self._slots)} sequences; {used} used, "
            f"{cached} cached and {free} free blocks of {self.block_size} tokens>"
        )

    def lookup(self, tokens: ArrayLike, salt: str | None = None) -> int:
        """How many of `tokens` the cache holds. Changes nothing."""
        return self._pool.lookup(_integers("tokens", tokens), _salt(salt))

    def match(self, seq: Name, tokens: ArrayLike, salt: str | None = None) -> int:
        """Open `seq` on the cached blocks that begin `tokens`; return how many tokens they hold.

        Refused unless all of `tokens` would fit. Only the hits are taken: `append` the rest.
        """
        with self._opening(self._new([_name(seq)])) as slots:
            return self._pool.match(int(slots[0]), _integers("tokens", tokens), _salt(salt))

    def lookup_window(self, tokens: ArrayLike, salt: str | None, window: int) -> int:
        """How many of `tokens` a `match_window` would find. Changes nothing."""
        return self._pool.lookup_window(_integers("tokens", tokens), _salt(salt), _window(window))

    def match_window(self, seq: Name, tokens: ArrayLike, salt: str | None, window: int) -> int:
        """Open a sequence with a sliding window, on the longest prefix whose window is cached."""
        arguments = _integers("tokens", tokens), _salt(salt), _window(window)
        with self._opening(self._new([_name(seq)])) as slots:
            return self._pool.match_window(int(slots[0]), *arguments)

    def slide(self, seqs: Any, positions: ArrayLike) -> None:
        """Release what lies before each sequence's window at a position. Its table shows -1."""
        self._on_rows(self._pool.slide, seqs, positions, "a position is past its sequence's end")

    def truncate(self, seqs: Any, lengths: ArrayLike) -> None:
        """Give back slots whose tokens have not been named, such as those of rejected drafts."""
        problem = "a length must lie between the named tokens and the end, and in no shared block"
        self._on_rows(self._pool.truncate, seqs, lengths, problem)

    def extend(self, seqs: Any, counts: ArrayLike) -> None:
        """Give each sequence room for more tokens, and open those that are new."""
        names = _names(seqs)
        with self._opening(names) as slots:
            self._pool.extend(slots, _counts(counts, len(names)))

    def insert(self, seqs: Any, counts: ArrayLike, tokens: ArrayLike) -> None:
        """Name the next tokens of each sequence, one after another. Blocks that fill get keys."""
        names = _names(seqs)
        slots, amounts = self._open(names), _counts(counts, len(names))
        tokens = _integers("tokens", tokens)
        if len(tokens) != amounts.sum():
            raise ValueError(
                f"counts add up to {amounts.sum()}, but there are {len(tokens)} tokens"
            )
        try:
            self._pool.insert(slots, amounts, tokens)
        except ValueError:  # all else has been checked, and the pool does not know the names
            raise ValueError(f"no room for these tokens in {seqs!r}: extend first") from None

    def append(self, seq: Name, tokens: ArrayLike) -> None:
        """`extend` and `insert` for one sequence."""
        tokens = _integers("tokens", tokens)
        counts = np.array([len(tokens)], np.int32)
        with self._opening([_name(seq)]) as slots:
            self._pool.extend(slots, counts)
        self._pool.insert(slots, counts, tokens)

    def fork(self, parent: Name, children: Any) -> Int32s:
        """Open new sequences that share the full blocks of `parent`. Returns as `reparent` does."""
        names = self._new(_names(children))
        return self.reparent(names, [_name(parent)] * len(names))

    def reparent(self, seqs: Any, parents: Any) -> Int32s:
        """The beam update: make each `seqs[i]` what `parents[i]` was, all at once.

        A parent of None or `PRUNE` releases its sequence. Sequences that are not listed stay.
        Returns the (source, target) pairs of blocks whose KV you must copy, shape [copies, 2].
        """
        names = _names(seqs)
        sources = [None if p is None or p == PRUNE else _name(p) for p in _listed(parents)]
        if len(sources) != len(names):
            raise ValueError(f"parents has {len(sources)} entries for {len(names)} sequences")
        pruned = [name for name, source in zip(names, sources, strict=True) if source is None]
        self._open([*pruned, *(source for source in sources if source is not None)])
        origins = np.array([PRUNE if s is None else self._slots[s] for s in sources], np.int32)
        with self._opening(names) as slots:
            copies = self._pool.reparent(slots, origins)
        self._close(pruned)
        return copies

    def release(self, seqs: Any) -> None:
        """Close sequences. For blocks from `allocate` or `hold`, see `release_blocks`."""
        names = _names(seqs)
        self._pool.release(self._open(names))
        self._close(names)

    def allocate(self, count: int) -> Int32s:
        """Blocks that belong to no sequence, each with one hold."""
        if bounded_int("count", count, 0, _INT32_MAX) > self.num_blocks:
            raise OutOfBlocks(count - self.num_blocks + self.usage()[0])
        return self._pool.allocate(int(count))

    def hold(self, blocks: ArrayLike) -> None:
        """Add a reference to each block, which is in use or cached. Repeats count."""
        self._pool.hold(_integers("blocks", blocks))

    def release_blocks(self, blocks: ArrayLike) -> None:
        """Drop a hold on each block. Repeats count."""
        self._pool.release_blocks(_integers("blocks", blocks))

    def table(self, seq: Name) -> Int32s:
        """The blocks of a sequence."""
        return self._pool.table(int(self._open([_name(seq)])[0]))

    def usage(self) -> tuple[int, int, int]:
        """The blocks that are (used, cached and unreferenced, free), which add up to the pool."""
        return self._pool.usage()

    def snapshot(self) -> PoolSnapshot:
        """A copy of the whole state."""
        inner = self._pool.snapshot()
        tables = {name: inner.tables[slot] for name, slot in self._slots.items()}
        lengths = {name: inner.lengths[slot] for name, slot in self._slots.items()}
        return replace(inner, tables=tables, lengths=lengths)

    def audit(self) -> None:
        """Raise `InvariantError` unless refcounts, tables, holds and the free order agree."""
        audit(self.snapshot(), self.block_size)

    def _on_rows(self, update: Any, seqs: Any, values: ArrayLike, problem: str) -> None:
        names = _names(seqs)
        arguments = self._open(names), _counts(values, len(names))
        try:
            update(*arguments)
        except ValueError:  # all else has been checked, and the pool does not know the names
            raise ValueError(f"in {seqs!r}, {problem}") from None

    def _open(self, names: list[Name]) -> Int32s:
        try:
            return np.array([self._slots[name] for name in names], np.int32)
        except KeyError as error:
            message = f"sequence {error} is not open: it was never made, or has been released"
            raise ValueError(message) from None

    def _new(self, names: list[Name]) -> list[Name]:
        for name in names:
            if name in self._slots:
                raise ValueError(f"sequence {name!r} is already open: release it first")
        return names

    @contextmanager
    def _opening(self, names: list[Name]) -> Iterator[Int32s]:
        """Slots for `names`. The new ones are given up again if the update fails."""
        new = [name for name in names if name not in self._slots]
        for name in new:
            self._slots[name] = self._spare_slots.pop() if self._spare_slots else len(self._slots)
        try:
            yield self._open(names)
        except Exception:
            self._close(new)
            raise

    def _close(self, names: list[Name]) -> None:
        self._spare_slots += [self._slots.pop(name) for name in names]


def _integers(what: str, values: Any) -> Int32s:
    if not isinstance(values, np.ndarray):  # `tolist` also brings arrays back from a GPU
        try:
            values = np.array(values.tolist() if hasattr(values, "tolist") else values)
        except ValueError:
            raise ValueError(f"{what} must be a flat list of integers") from None
    if values.ndim > 1:
        raise ValueError(f"{what} must be a flat list, not of shape {values.shape}")
    if values.dtype != np.int32 and values.size:
        if values.dtype.kind not in "iu":
            raise TypeError(f"{what} must be integers of at most 32 bits, not {values.dtype}")
        if values.min() < -_INT32_MAX - 1 or values.max() > _INT32_MAX:
            raise ValueError(f"{what} must fit 32 signed bits")
    values = np.ascontiguousarray(values, np.int32)
    return values if values.flags.writeable else values.copy()  # or every kernel compiles again


def _counts(counts: Any, rows: int) -> Int32s:
    values = _integers("counts", counts)
    if np.ndim(counts) == 0:
        values = values.repeat(rows)
    if len(values) != rows:
        raise ValueError(f"counts has {len(values)} entries for {rows} sequences")
    if (values < 0).any():
        raise ValueError(f"counts cannot be negative, got {values.min()}")
    return values


def _window(window: Any) -> int:
    return bounded_int("window", window, 1, _INT32_MAX)


def _salt(salt: Any) -> str | None:
    if salt is not None and not isinstance(salt, str):
        raise TypeError(f"salt must be a string or None, not {salt!r}")
    return salt


def _name(name: Any) -> Name:
    if isinstance(name, str):
        return name
    if isinstance(name, bool) or not isinstance(name, int | np.integer):
        raise TypeError(f"a sequence is named by a string or an integer, not {name!r}")
    if name < 0:
        raise ValueError(f"a sequence's number cannot be negative, got {name}")
    return int(name)


def _listed(values: Any) -> list[Any]:
    values = values.tolist() if hasattr(values, "tolist") else values
    return [values] if isinstance(values, str) or not np.iterable(values) else list(values)


def _names(seqs: Any) -> list[Name]:
    names: dict[Name, None] = {}
    for name in map(_name, _listed(seqs)):
        if name in names:
            raise ValueError(f"sequence {name!r} is listed twice")
        names[name] = None
    return list(names)
