"""The block pool on a GPU, on its own. The host keeps only the prefix index."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from kernels_numba import pool_layout as layout
from kernels_numba.cpu import pool_trim, prefix
from kernels_numba.cpu.pool_state import handle_of
from testbed.backends import pool_host
from testbed.backends.gpu import Gpu
from testbed.backends.pool_device import DevicePool
from testbed.core.pool import PRUNE, Int32s, PoolSnapshot


class GpuPool:
    """A `Pool` whose kernels decide every refusal, so each update waits for the device."""

    def __init__(
        self,
        num_blocks: int,
        block_size: int,
        prefix_cache: bool = True,
        hash_bits: int = 64,
        *,
        gpu: Gpu,
    ) -> None:
        self.num_blocks, self.block_size = num_blocks, block_size
        self._host = pool_host.new_state(num_blocks, block_size, prefix_cache, hash_bits)
        self._arena = len(self._host.tables)
        self._salts = pool_host.Salts()
        self._stale = False  # whether the host's copy of the tables is out of date
        self.device = DevicePool(gpu, self._host)

    def lookup(self, tokens: Int32s, salt: str | None = None) -> int:
        return prefix.lookup(handle_of(self._host), tokens, self._salts[salt]) * self.block_size

    def lookup_window(self, tokens: Int32s, salt: str | None, window: int) -> int:
        return len(self._hits(tokens, salt, window)[0]) * self.block_size

    def match(self, seq: int, tokens: Int32s, salt: str | None = None) -> int:
        return self.match_window(seq, tokens, salt, 0)

    def match_window(self, seq: int, tokens: Int32s, salt: str | None, window: int) -> int:
        self._admit_rows(np.array([seq], np.int32))
        if self._host.seqs[layout.CAPACITY, seq]:
            raise pool_host.error_for(layout.ALREADY_OPEN, seq)
        hits, chain = self._hits(tokens, salt, window)
        hit, blocks = len(hits) * self.block_size, -(-len(tokens) // self.block_size)
        self._run(self.device.attach, seq, hits, len(hits) if window else blocks, 0)
        self._host.seqs[layout.STORED : layout.SEQ_FIELDS, seq] = (
            hit,
            self._salts[salt],
            window,
            chain,
        )
        return hit

    def truncate(self, seqs: Int32s, lengths: Int32s) -> None:
        self._try_on_host(pool_trim.truncate, seqs, lengths)
        self._run(self.device.on_rows, layout.TRUNCATE, seqs, lengths)

    def slide(self, seqs: Int32s, positions: Int32s) -> None:
        slid, usage = np.empty((2, len(seqs)), np.int32), np.empty((1, 3), np.int64)
        count = self._try_on_host(pool_trim.slide, seqs, positions, 1, usage, slid)
        self._run(self.device.on_rows, layout.SLIDE, *slid[:, :count])

    def extend(self, seqs: Int32s, counts: Int32s) -> None:
        self._admit_rows(seqs, counts)
        _reject(layout.NEGATIVE, counts[counts < 0])
        self._taken(self._run(self.device.extend, seqs, counts, 1))

    def insert(self, seqs: Int32s, counts: Int32s, tokens: Int32s) -> None:
        self._read_tables()
        if status := prefix.insert(handle_of(self._host), seqs, counts, tokens):
            raise pool_host.error_for(status, int(self._host.counters[layout.DETAIL]))
        keyed = self._host.blocks[layout.TAKEN, : self._host.counters[layout.LISTED_BLOCKS]]
        self.device.on_blocks(layout.KEY, keyed)

    def reparent(self, seqs: Int32s, parents: Int32s) -> Int32s:
        self._admit_rows(seqs, parents)
        self._require_open(np.where(parents == PRUNE, seqs, parents))

        def update() -> None:
            self.device.relink(seqs, parents)
            self.device.copy_tails()

        targets = self._taken(self._run(update))
        sources = self.device.read_list(layout.SOURCES, len(targets))
        for field in self._host.seqs[layout.STORED : layout.SEQ_FIELDS]:
            field[seqs] = np.where(parents == PRUNE, 0, field[parents])
        if self._host.tokens.size:
            self._host.tokens[targets] = self._host.tokens[sources]
        return np.stack([sources, targets], axis=1)

    def release(self, seqs: Int32s) -> None:
        self._require_open(seqs)
        self.reparent(seqs, np.full(len(seqs), PRUNE, np.int32))

    def allocate(self, count: int) -> Int32s:
        return self._taken(self._run(self.device.allocate, count))

    def hold(self, blocks: Int32s) -> None:
        self._on_blocks(layout.HOLD, blocks)

    def release_blocks(self, blocks: Int32s) -> None:
        self._on_blocks(layout.RELEASE_BLOCKS, blocks)

    def usage(self) -> tuple[int, int, int]:
        cached, free = self.device.read_counters()[[layout.CACHED, layout.BLANKS]].tolist()
        return self.num_blocks - cached - free, cached, free

    def table(self, seq: int) -> Int32s:
        self._read_tables()
        return pool_host.table_of(self._host, seq)

    def snapshot(self) -> PoolSnapshot:
        return pool_host.snapshot_of(self.device.read_state(self._host))

    def _hits(self, tokens: Int32s, salt: str | None, window: int) -> tuple[Int32s, int]:
        return pool_host.hits_of(
            self._host, handle_of(self._host), tokens, self._salts[salt], window
        )

    def _try_on_host(self, kernel: Callable[..., int], *arguments: Any) -> int:
        """Find a misuse on a copy of the state: the device's kernels for these refuse nothing."""
        copy = self.device.read_state(self._host)._replace(seqs=self._host.seqs.copy())
        copy.seqs[layout.LISTED] = -1
        if (result := kernel(handle_of(copy), *arguments)) < 0:
            raise pool_host.error_for(result, int(copy.counters[layout.DETAIL]))
        return result

    def _run(self, enqueue: Callable[..., None], *arguments: Any) -> int:
        """Carry out an update, or raise its refusal. Returns the length of the list TAKEN."""
        while True:
            enqueue(*arguments)
            counters = self.device.read_counters().tolist()
            status, detail = counters[layout.STATUS], counters[layout.DETAIL]
            if status != layout.NEEDS_ARENA:
                break
            self._arena = pool_host.arena_size(self._host, self._arena, detail)
            self.device.repack(self._arena)
        self._host.seqs[: layout.LENGTH + 1], self._stale = self.device.read_seqs(), True
        if status:
            raise pool_host.error_for(status, detail)
        return counters[layout.LISTED_BLOCKS]

    def _taken(self, count: int) -> Int32s:
        blocks = self.device.read_list(layout.TAKEN, count)
        prefix.forget_all(handle_of(self._host), blocks)
        return blocks

    def _on_blocks(self, operation: int, blocks: Int32s) -> None:
        _reject(layout.UNKNOWN_BLOCK, blocks[(blocks < 0) | (blocks >= self.num_blocks)])
        self._run(self.device.on_blocks, operation, blocks)

    def _read_tables(self) -> None:
        if self._stale:
            self._host, self._stale = self._host._replace(tables=self.device.read_tables()), False

    def _admit_rows(self, seqs: Int32s, values: Int32s | None = None) -> None:
        """Check the rows of an update, and make room for the highest."""
        if values is not None and len(values) != len(seqs):
            raise pool_host.error_for(layout.WRONG_SHAPE, len(seqs))
        ordered = np.sort(seqs)
        _reject(layout.NEGATIVE, ordered[ordered < 0])
        _reject(layout.LISTED_TWICE, ordered[1:][ordered[1:] == ordered[:-1]])
        if len(seqs) and ordered[-1] >= self._host.seqs.shape[1]:
            self._host = pool_host.with_sequence(self._host, int(ordered[-1]))
            self.device.reserve(self._host.seqs.shape[1])

    def _require_open(self, seqs: Int32s) -> None:
        is_open = np.isin(seqs, np.flatnonzero(self._host.seqs[layout.CAPACITY]))
        _reject(layout.NOT_OPEN, seqs[~is_open])


def _reject(status: int, offenders: Int32s) -> None:
    if len(offenders):
        raise pool_host.error_for(status, int(offenders[0]))
