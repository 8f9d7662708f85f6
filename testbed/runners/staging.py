"""The buffers that carry a span's rows to the model, and their padding to fixed sizes."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Collection

import numpy as np

from testbed.backends.cpu_model import stage_rows
from testbed.core.batch import PADDING_ROW
from testbed.core.errors import InputError
from testbed.core.plan import Ints, Sequences

_PADDING_WORDS = PADDING_ROW.reshape(1).view(np.int32)


class StagedBatch:
    """Refilled in place for every span, like the input buffers of a captured graph."""

    def __init__(self, sequences: Sequences, graph_sizes: Collection[int] = ()) -> None:
        if any(size < 1 for size in graph_sizes):
            raise InputError(f"graph_sizes must be positive, not {sorted(graph_sizes)}")
        self._sequences = sequences
        self._sizes = sorted(graph_sizes)
        self.buffer = np.full(max([len(sequences.records), *graph_sizes]), PADDING_ROW)
        self._words = self.buffer.view(np.int32).reshape(len(self.buffer), -1)
        self._chunks = np.empty(2048, np.int32)
        self._no_chunks = self._chunks[:0]
        self.rows, self.chunks = self.buffer[:0], self._no_chunks
        self.padded = self.plain = self.unverified = False

    def stage(self, slots: Ints, counts: Ints) -> None:
        sequences = self._sequences
        used, self.plain, self.unverified = stage_rows(
            slots, counts, sequences.records, sequences.tokens, self.buffer, self._chunks
        )
        if used > len(self._chunks):
            self._chunks = np.empty(2 * used, np.int32)
            return self.stage(slots, counts)
        self.chunks = self._chunks[:used] if used else self._no_chunks
        size = live = len(slots)
        self.padded = bool(self._sizes) and not used and live <= self._sizes[-1]
        if self.padded:
            size = self._sizes[bisect_left(self._sizes, live)]
            self.clear(live, size)
        self.rows = self.buffer[:size]

    def clear(self, start: int, stop: int) -> None:
        """Turn rows into padding: they still hold sequences of an earlier, larger batch."""
        self._words[start:stop] = _PADDING_WORDS  # far faster than assigning records
