"""A CPU pool that answers at once, and a pool on a GPU that repeats what it accepted."""

from __future__ import annotations

from typing import Any

import numpy as np

from kernels_numba import pool_layout as layout
from testbed.backends import pool_host
from testbed.backends.cpu_pool import CpuPool
from testbed.backends.gpu import Gpu
from testbed.backends.policy_pool import PolicyPool
from testbed.backends.pool_device import DevicePool
from testbed.core.errors import InvariantError
from testbed.core.pool import ONE_A_STEP, PRUNE, Int32s, Int64s, PoolSnapshot


class MirroredPool(CpuPool):
    """Models read the tables of `device`. Only `snapshot` reads it back, to compare the two."""

    def __init__(self, *arguments: Any, gpu: Gpu, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.device = DevicePool(gpu, self.state)

    def admit(self, seq: int, tokens: Int32s, salt: str | None, budget: int, spare: int = 0) -> int:
        hit, size = CpuPool.admit(self, seq, tokens, salt, budget, spare), self.block_size
        start = self.starts.item(seq)
        hits = self.tables[start : start + hit // size]
        self.device.attach(seq, hits, -(-len(tokens) // size), spare)
        self._seq[0], self._count[0] = seq, min(len(tokens) - hit, budget)
        self.device.extend(self._seq, self._count, 1)
        self._send_keys()
        return hit

    def attach(self, seq: int, hits: Int32s, length: int, salt: str | None, spare: int) -> None:
        super().attach(seq, hits, length, salt, spare)
        self.device.attach(seq, hits, -(-length // self.block_size), spare)

    def extend_span(
        self,
        seqs: Int32s,
        counts: Int32s,
        steps: int,
        usage: Int64s,
        grown: Int32s = ONE_A_STEP,
        commit: bool = True,
    ) -> int:
        done = super().extend_span(seqs, counts, steps, usage, grown, commit)
        self.device.extend(seqs, counts, done, grown, commit)
        return done

    def truncate(self, seqs: Int32s, lengths: Int32s) -> None:
        super().truncate(seqs, lengths)
        self.device.on_rows(layout.TRUNCATE, seqs, lengths)

    def slide_span(self, seqs: Int32s, positions: Int32s, steps: int, usage: Int64s) -> None:
        slid = super().slide_span(seqs, positions, steps, usage)
        if slid.size:
            self.device.on_rows(layout.SLIDE, *slid)

    def insert(self, seqs: Int32s, counts: Int32s, tokens: Int32s) -> None:
        super().insert(seqs, counts, tokens)
        self._send_keys()

    def insert_tokens(self, *arguments: Any, **options: Any) -> None:
        super().insert_tokens(*arguments, **options)
        self._send_keys()

    def relink(self, seqs: Int32s, parents: Int32s) -> int:
        copies = super().relink(seqs, parents)
        self.device.relink(seqs, parents)
        return copies

    def copy_tails(self, count: int) -> Int32s:
        copies = super().copy_tails(count)
        if count:
            self.device.copy_tails()
        return copies

    def release(self, seqs: Int32s) -> None:
        super().release(seqs)
        self.device.relink(seqs, np.array([PRUNE] * len(seqs), np.int32))

    def allocate(self, count: int) -> Int32s:
        blocks = super().allocate(count)
        self.device.allocate(count)
        return blocks

    def hold(self, blocks: Int32s) -> None:
        super().hold(blocks)
        self.device.on_blocks(layout.HOLD, blocks)

    def release_blocks(self, blocks: Int32s) -> None:
        super().release_blocks(blocks)
        self.device.on_blocks(layout.RELEASE_BLOCKS, blocks)

    def snapshot(self) -> PoolSnapshot:
        host, state = super().snapshot(), self.device.read_state(self.state)
        difference = host.difference(pool_host.snapshot_of(state))
        if refusals := state.counters[layout.REFUSALS]:
            difference = f"the device refused {refusals} updates that the host accepted"
        if difference:
            raise InvariantError("device_equals_host", f"the host and its device: {difference}")
        return host

    def _send_keys(self) -> None:
        if count := self._counters[layout.LISTED_BLOCKS]:
            self.device.on_blocks(layout.KEY, self.state.blocks[layout.TAKEN, :count])

    def _recover(self, status: int) -> None:
        super()._recover(status)
        if status == layout.NEEDS_SEQS:
            self.device.reserve(len(self.starts))
        elif status == layout.NEEDS_ARENA:
            self.device.repack(len(self.tables))


class MirroredPolicyPool(MirroredPool, PolicyPool):
    """The policy names its victims on the host, and both pools evict them."""

    admit = CpuPool.admit_in_parts

    def _evict(self, victims: Int32s) -> None:
        super()._evict(victims)
        self.device.on_blocks(layout.EVICT, victims)
