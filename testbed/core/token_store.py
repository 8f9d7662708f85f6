"""A list of int32 items for each slot, in one array that compiled loops can take."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int32]

START, LENGTH, CAPACITY = range(3)  # the rows of `extents`
_SPARE = 64  # items; with them, a list that grows by one at a time seldom moves


class TokenStore:
    """Memory follows what the lists hold, however long they might become.

    A slot's list begins at `data[starts[slot]]`, and both may change whenever any list grows.
    """

    def __init__(self, slots: int) -> None:
        self._adopt(np.zeros((3, slots), np.int64))
        self.data: Ints = np.zeros(1024, np.int32)
        self._top = 0

    def _adopt(self, extents: NDArray[np.int64]) -> None:
        self.extents, self.starts, self.lengths = extents, extents[START], extents[LENGTH]
        # A memoryview reads and writes single numbers several times faster than an array.
        self._starts, self._lengths, self._capacities = (row.data for row in extents)

    def grow(self, slots: int) -> None:
        """Add empty lists, up to `slots` in all."""
        more = np.zeros((3, slots - len(self.starts)), np.int64)
        self._adopt(np.concatenate([self.extents, more], axis=1))

    def get(self, slot: int) -> Ints:
        """A view of the slot's list, until the next change."""
        start = self._starts[slot]
        return self.data[start : start + self._lengths[slot]]

    def clear(self, slot: int, room: int) -> None:
        """Empty a list, and give it room for so many items."""
        self._lengths[slot] = 0
        if room > self._capacities[slot]:
            self._move(slot, room)

    def set(self, slot: int, items: Any) -> None:
        size = len(items)
        if size > self._capacities[slot]:
            self.clear(slot, size)
        start, self._lengths[slot] = self._starts[slot], size
        self.data[start : start + size] = items

    def append(self, slot: int, items: Any) -> None:
        old = self._lengths[slot]
        new = old + len(items)
        if new > self._capacities[slot]:
            self._move(slot, new)
        start, self._lengths[slot] = self._starts[slot], new
        self.data[start + old : start + new] = items

    def reserve(self, slots: Ints, items: int) -> None:
        """Make room for `items` more in each of the lists."""
        for slot in slots.tolist():
            if self._lengths[slot] + items > self._capacities[slot]:
                self._move(slot, self._lengths[slot] + items)

    def append_each(self, slots: Ints, tokens: Ints) -> None:
        """Append `tokens[i]` to `slots[i]`."""
        self.reserve(slots, 1)
        self.data[self.starts[slots] + self.lengths[slots]] = tokens
        self.lengths[slots] += 1

    def _move(self, slot: int, size: int) -> None:
        items, capacity = self.get(slot), size + size // 2 + _SPARE
        if self._top + capacity > len(self.data):
            self._capacities[slot] = 0
            self._repack(capacity)
        self.data[self._top : self._top + len(items)] = items
        self._starts[slot], self._capacities[slot] = self._top, capacity
        self._top += capacity

    def _repack(self, spare: int) -> None:
        """Leave behind the extents that lists have outgrown."""
        sizes = self.extents[CAPACITY]
        starts, self._top = np.cumsum(sizes) - sizes, int(sizes.sum())
        data = np.zeros(2 * (self._top + spare), np.int32)
        for slot in np.flatnonzero(sizes).tolist():
            items = self.get(slot)
            data[starts[slot] : starts[slot] + len(items)] = items
        self.data, self.starts[:] = data, starts
