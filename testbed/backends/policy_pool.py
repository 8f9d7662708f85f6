"""The CPU pool under an eviction policy that is written in Python."""

from __future__ import annotations

from typing import Any

import numpy as np

from kernels_numba import pool_layout as layout
from kernels_numba.cpu import pool_blocks, prefix
from testbed.backends.cpu_pool import CpuPool
from testbed.core.errors import InvariantError
from testbed.core.pool import EvictionPolicy, Int32s, Int64s


class PolicyPool(CpuPool):
    """Tells the policy which blocks may be evicted, and asks it whenever one must be."""

    def __init__(self, *arguments: Any, policy: EvictionPolicy, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.state.counters[layout.NAMED_VICTIMS] = 1
        self._policy = policy
        self._hit_counts = np.zeros(self.num_blocks, np.int64)
        self._evictable: set[int] = set()

    admit = CpuPool.admit_in_parts

    def attach(self, seq: int, hits: Int32s, length: int, salt: str | None, spare: int) -> None:
        super().attach(seq, hits, length, salt, spare)
        blocks = hits[hits != layout.NONE]
        self._hit_counts[blocks] += 1
        self._withdraw(blocks)

    def truncate(self, seqs: Int32s, lengths: Int32s) -> None:
        super().truncate(seqs, lengths)
        self._offer_released()

    def slide_span(self, seqs: Int32s, positions: Int32s, steps: int, usage: Int64s) -> Any:
        slid = super().slide_span(seqs, positions, steps, usage)
        self._offer_released()
        return slid

    def hold(self, blocks: Int32s) -> None:
        super().hold(blocks)
        self._withdraw(blocks)

    def relink(self, seqs: Int32s, parents: Int32s) -> int:
        copies = super().relink(seqs, parents)
        self._offer_released()
        return copies

    def release(self, seqs: Int32s) -> None:
        super().release(seqs)
        self._offer_released()

    def release_blocks(self, blocks: Int32s) -> None:
        super().release_blocks(blocks)
        self._offer_released()

    def _withdraw(self, blocks: Int32s) -> None:
        for block in blocks.tolist():
            if block in self._evictable:
                self._evictable.remove(block)
                self._policy.remove(block)

    def _offer_released(self) -> None:
        if count := self._counters[layout.CACHED] - len(self._evictable):
            tail = self._counters[layout.QUEUE_TAIL]
            blocks = self.state.queue[tail - count : tail]
            hits, depths = self._hit_counts[blocks], self.state.entries[blocks, prefix.DEPTH]
            self._evictable.update(blocks.tolist())
            for entry in zip(blocks.tolist(), hits.tolist(), depths.tolist(), strict=True):
                self._policy.add(*entry)

    def _recover(self, status: int) -> None:
        if status != layout.NEEDS_VICTIMS:
            return super()._recover(status)
        victims = []
        try:
            for _ in range(self._counters[layout.DETAIL]):
                victims.append(self._next_victim())
        finally:  # if the policy fails half way, the pool still agrees with what it has said
            self._evict(np.array(victims, np.int32))

    def _next_victim(self) -> int:
        block = self._policy.evict()
        if not isinstance(block, int | np.integer) or block not in self._evictable:
            name = type(self._policy).__name__
            raise InvariantError(
                "victim_is_evictable",
                f"{name}.evict() named {block!r}, which is not a cached block without references",
                block=int(block) if isinstance(block, int | np.integer) else None,
            )
        self._evictable.remove(int(block))
        return int(block)

    def _evict(self, victims: Int32s) -> None:
        pool_blocks.evict(self._handle, victims)
        self._hit_counts[victims] = 0
