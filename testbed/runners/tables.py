"""Block tables that another engine's scheduler decides, in the form that the kernels read."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from testbed.core.errors import InvariantError
from testbed.core.plan import Ints
from testbed.core.step import NULL_BLOCK
from testbed.core.token_store import TokenStore


class HostTables:
    """A `BlockTables`. Each table ends in a null block, so that one which is too short shows."""

    def __init__(self, num_blocks: int, block_size: int, groups: int, slots: int) -> None:
        self.num_blocks, self.block_size, self._groups = num_blocks, block_size, groups
        self._store = TokenStore(slots * groups)
        self.starts: NDArray[np.int64] = self._store.starts

    @property
    def tables(self) -> Ints:
        return self._store.data

    def get(self, slot: int, group: int = 0) -> Ints:
        return self._store.get(slot * self._groups + group)[:-1]

    def set(self, slot: int, group: int, blocks: Iterable[int]) -> None:
        self._store.lengths[slot * self._groups + group] = 0
        self.append(slot, group, blocks)

    def append(self, slot: int, group: int, blocks: Iterable[int]) -> None:
        table, entries = slot * self._groups + group, [*blocks, NULL_BLOCK]
        for block in min(entries), max(entries):
            if not NULL_BLOCK <= block < self.num_blocks:
                raise InvariantError("blocks_add_up", "a table names an unknown block", block=block)
        self._store.lengths[table] = max(self._store.lengths[table] - 1, 0)
        self._store.append(table, entries)
