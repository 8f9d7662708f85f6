"""A list of int32 items for each slot, in one array that compiled loops can take."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from kernels_numba.cpu.jit import jit

Ints = NDArray[np.int32]

START, LENGTH, CAPACITY = range(3)  # the rows of `extents`
_SPARE = 64  # items; with them, a list that grows by one at a time seldom moves


class TokenStore:
    """Memory follows what the lists hold, however long they might become.

    An item is `width` words. A slot's list begins at word `starts[slot]` of `data`, and both may
    change whenever any list grows.
    """

    def __init__(self, slots: int, width: int = 1) -> None:
        self.width = width
        self.extents = np.zeros((3, slots), np.int64)
        self.starts, self.lengths, self._capacities = self.extents
        self.data: Ints = np.zeros(1024, np.int32)
        self._top = 0

    def grow(self, slots: int) -> None:
        """Add empty lists, up to `slots` in all."""
        self.extents = np.pad(self.extents, [(0, 0), (0, slots - len(self.starts))])
        self.starts, self.lengths, self._capacities = self.extents

    def get(self, slot: int) -> Ints:
        """A view of the slot's words, until the next change."""
        start = self.starts.item(slot)
        return self.data[start : start + self.width * self.lengths.item(slot)]

    def clear(self, slot: int, room: int) -> None:
        """Empty a list, and give it room for so many items."""
        self.lengths[slot] = 0
        if room > self._capacities.item(slot):
            self._move(slot, room)

    def set(self, slot: int, words: Any) -> None:
        self.lengths[slot] = 0
        self.append(slot, words)

    def append(self, slot: int, words: Any) -> None:
        old = self.lengths.item(slot)
        new = old + len(words) // self.width
        if new > self._capacities.item(slot):
            self._move(slot, new)
        end = self.starts.item(slot) + old * self.width
        self.data[end : end + len(words)] = words
        self.lengths[slot] = new

    def reserve(self, slots: Ints, items: int) -> None:
        """Make room for `items` more in each of the lists."""
        for slot in slots[self.lengths[slots] + items > self._capacities[slots]].tolist():
            self._move(slot, self.lengths.item(slot) + items)

    def append_lines(self, slots: Ints, tokens: Ints, items: Ints | None = None) -> None:
        """Append column i of `tokens` [lines, columns] to `slots[i]`, less its negative entries.

        With `items` [lines, columns, width], append those in place of the tokens.
        """
        words = (tokens if items is None else items).reshape(-1)
        while not _append_lines(self.data, self.extents, self.width, slots, tokens, words):
            self.reserve(slots, len(tokens))

    def _move(self, slot: int, items: int) -> None:
        words, capacity = self.get(slot), items + items // 2 + _SPARE
        if self._top + capacity * self.width > len(self.data):
            self._capacities[slot] = 0
            self._repack(capacity * self.width)
        self.data[self._top : self._top + len(words)] = words
        self.starts[slot], self._capacities[slot] = self._top, capacity
        self._top += capacity * self.width

    def _repack(self, spare: int) -> None:
        """Leave behind the extents that lists have outgrown."""
        sizes = self._capacities * self.width
        starts, self._top = np.cumsum(sizes) - sizes, int(sizes.sum())
        data = np.zeros(2 * (self._top + spare), np.int32)
        for slot in np.flatnonzero(sizes).tolist():
            words = self.get(slot)
            data[starts[slot] : starts[slot] + len(words)] = words
        self.data, self.starts[:] = data, starts


@jit(_nrt=False, nogil=False)
def _append_lines(data: Any, extents: Any, width: int, slots: Any, tokens: Any, words: Any) -> bool:
    """False, with nothing changed, if a list may lack the room."""
    for slot in slots:
        if extents[LENGTH, slot] + len(tokens) > extents[CAPACITY, slot]:
            return False
    for column, slot in enumerate(slots):
        end = extents[START, slot] + width * extents[LENGTH, slot]
        for line in range(len(tokens)):
            if tokens[line, column] >= 0:
                first = (line * tokens.shape[1] + column) * width
                for word in range(width):
                    data[end + word] = words[first + word]
                end += width
                extents[LENGTH, slot] += 1
    return True
