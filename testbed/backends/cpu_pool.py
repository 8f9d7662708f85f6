"""The block pool on the CPU: a compiled call for each operation, and no check outside it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from kernels_numba import pool_layout as layout
from kernels_numba.cpu import pool, pool_blocks, pool_trim, prefix
from kernels_numba.cpu.pool_state import State, handle_of
from testbed.backends import pool_host
from testbed.core.pool import ONE_A_STEP, Int32s, Int64s, PoolSnapshot


class CpuPool:
    """A `SpanPool` that evicts the least recently released block."""

    def __init__(
        self, num_blocks: int, block_size: int, prefix_cache: bool = True, hash_bits: int = 64
    ) -> None:
        self.num_blocks, self.block_size = num_blocks, block_size
        self._adopt(pool_host.new_state(num_blocks, block_size, prefix_cache, hash_bits))
        self.refcounts: Int32s = self.state.blocks[layout.REFS]
        self.holds: Int32s = self.state.blocks[layout.HOLDS]
        self._salts = pool_host.Salts()
        self._seq, self._count = np.zeros(1, np.int32), np.zeros(1, np.int32)
        self._usage = np.zeros((1, 3), np.int64)
        self._slid = np.empty((2, 0), np.int32)
        self._work = np.zeros((layout.SEQ_FIELDS + 1, 0), np.int64)

    def lookup(self, tokens: Int32s, salt: str | None = None) -> int:
        return prefix.lookup(self._handle, tokens, self._salts[salt]) * self.block_size

    def lookup_window(self, tokens: Int32s, salt: str | None, window: int) -> int:
        return len(self._hits(tokens, salt, window)[0]) * self.block_size

    def hits_in_use(self, tokens: Int32s, salt: str | None, window: int) -> int:
        hits = self._hits(tokens, salt, window)[0]
        return int(np.count_nonzero(self.refcounts[hits[hits != layout.NONE]]))

    def match(self, seq: int, tokens: Int32s, salt: str | None = None, spare: int = 0) -> int:
        hits = self._hits(tokens, salt, 0)[0]
        self.attach(seq, hits, len(tokens), salt, spare)
        return len(hits) * self.block_size

    def match_window(self, seq: int, tokens: Int32s, salt: str | None, window: int) -> int:
        hits, chain = self._hits(tokens, salt, window)
        self.attach(seq, hits, len(hits) * self.block_size, salt, 0)
        self.state.seqs[layout.WINDOW : layout.CHAIN + 1, seq] = window, chain
        return len(hits) * self.block_size

    def attach(self, seq: int, hits: Int32s, length: int, salt: str | None, spare: int) -> None:
        """Open `seq` on these blocks, if `length` tokens and `spare` more blocks would fit."""
        self._call(pool.attach, seq, hits, length, self._salts[salt], spare)

    def admit(self, seq: int, tokens: Int32s, salt: str | None, budget: int, spare: int = 0) -> int:
        while (hit := pool.admit(self._handle, seq, tokens, self._salts[salt], budget, spare)) < 0:
            self._recover(hit)
        return hit

    def admit_in_parts(
        self, seq: int, tokens: Int32s, salt: str | None, budget: int, spare: int = 0
    ) -> int:
        """`admit` for a subclass that follows each part of it."""
        hit = self.match(seq, tokens, salt, spare)
        chunk = tokens[hit : hit + budget]
        self._seq[0], self._count[0] = seq, len(chunk)
        self.extend_span(self._seq, self._count, 1, self._usage)
        self.insert(self._seq, self._count, chunk)
        return hit

    def extend(self, seqs: Int32s, counts: Int32s) -> None:
        self.extend_span(seqs, counts, 1, self._usage)

    def extend_span(
        self,
        seqs: Int32s,
        counts: Int32s,
        steps: int,
        usage: Int64s,
        grown: Int32s = ONE_A_STEP,
        commit: bool = True,
    ) -> int:
        while (done := pool.extend(self._handle, seqs, counts, grown, steps, usage, commit)) < 0:
            self._recover(done)
        return done

    def reserve(
        self, seqs: Int32s, counts: Int32s, steps: int, usage: Int64s, grown: Int32s = ONE_A_STEP
    ) -> int:
        return self.extend_span(seqs, counts, steps, usage, grown, commit=False)

    def truncate(self, seqs: Int32s, lengths: Int32s) -> None:
        self._call(pool_trim.truncate, seqs, lengths)

    def slide(self, seqs: Int32s, positions: Int32s) -> None:
        self.slide_span(seqs, positions, 1, self._usage)

    def slide_span(self, seqs: Int32s, positions: Int32s, steps: int, usage: Int64s) -> Any:
        """Returns the sequences that freed any blocks, in turn, and how many each has behind it."""
        if len(seqs) * steps > self._slid.shape[1]:
            self._slid = np.empty((2, 2 * len(seqs) * steps), np.int32)
        count = self._call(pool_trim.slide, seqs, positions, steps, usage, self._slid)
        return self._slid[:, :count]

    def steps_while_shared(self, seqs: Int32s, positions: Int32s, steps: int) -> int:
        return pool_trim.steps_while_shared(self._handle, seqs, positions, steps)

    def insert(self, seqs: Int32s, counts: Int32s, tokens: Int32s) -> None:
        if status := prefix.insert(self._handle, seqs, counts, tokens):
            self._recover(status)

    def insert_tokens(
        self,
        seqs: Int32s,
        tokens: Int32s,
        starts: Int64s,
        steps: int,
        limits: Int64s,
        grown: Int32s = ONE_A_STEP,
    ) -> None:
        if status := prefix.insert_span(self._handle, seqs, tokens, starts, limits, grown, steps):
            self._recover(status)

    def reparent(self, seqs: Int32s, parents: Int32s) -> Int32s:
        return self.copy_tails(self.relink(seqs, parents))

    def relink(self, seqs: Int32s, parents: Int32s) -> int:
        """The half of `reparent` that can be refused. Returns how many tails are to be copied."""
        if len(seqs) > self._work.shape[1]:
            self._work = np.zeros((len(self._work), 2 * len(seqs)), np.int64)
        return self._call(pool.relink, seqs, parents, self._work)

    def copy_tails(self, count: int) -> Int32s:
        """The other half. Until it has run, forks point at their parents' tails, uncounted."""
        copies = np.empty((count, 2), np.int32)
        if count:
            self._call(pool.copy_tails, self._work, copies)
        return copies

    def release(self, seqs: Int32s) -> None:
        if status := pool.release(self._handle, seqs):
            self._recover(status)

    def allocate(self, count: int) -> Int32s:
        """Blocks that belong to no sequence, each with one hold."""
        blocks = np.empty(count, np.int32)
        while status := pool_blocks.allocate(self._handle, blocks):
            self._recover(status)
        return blocks

    def hold(self, blocks: Int32s) -> None:
        self._call(pool_blocks.hold, blocks)

    def release_blocks(self, blocks: Int32s) -> None:
        if status := pool_blocks.release_blocks(self._handle, blocks):
            self._recover(status)

    def usage(self) -> tuple[int, int, int]:
        cached, free = self._counters[layout.CACHED], self._counters[layout.BLANKS]
        return self.num_blocks - cached - free, cached, free

    def shared_blocks(self) -> int:
        return self._counters[layout.SHARED]

    def table(self, seq: int) -> Int32s:
        return pool_host.table_of(self.state, seq)

    def snapshot(self) -> PoolSnapshot:
        return pool_host.snapshot_of(self.state)

    def _hits(self, tokens: Int32s, salt: str | None, window: int) -> tuple[Int32s, int]:
        return pool_host.hits_of(self.state, self._handle, tokens, self._salts[salt], window)

    def _call(self, kernel: Callable[..., int], *arguments: Any) -> int:
        while (result := kernel(self._handle, *arguments)) < 0:
            self._recover(result)
        return result

    def _recover(self, status: int) -> None:
        """Provide what a kernel asked for, so that it can be called again, or raise."""
        detail = self._counters[layout.DETAIL]
        if status == layout.NEEDS_SEQS:
            self._adopt(pool_host.with_sequence(self.state, detail))
        elif status == layout.NEEDS_ARENA:
            self._repack(pool_host.arena_size(self.state, len(self.tables), detail))
        else:
            raise pool_host.error_for(status, detail)

    def _repack(self, size: int) -> None:
        arena = np.zeros(size, np.int32)
        pool.repack(self._handle, arena)
        self._adopt(self.state._replace(tables=arena))

    def _adopt(self, state: State) -> None:
        self.state, self._handle = state, handle_of(state)
        self.tables: Int32s = state.tables
        self.starts: Int64s = state.seqs[layout.START]
        self._counters = state.counters.data  # reads as Python integers, and quickly
