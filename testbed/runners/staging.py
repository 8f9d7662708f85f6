"""The buffers that carry a plan's rows to the model, and their padding to fixed sizes."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Collection
from functools import cache
from typing import Any

import numpy as np

from testbed.backends.cpu_model import layout, spans
from testbed.core.batch import Rows
from testbed.core.errors import InputError, InvariantError
from testbed.core.plan import Ints
from testbed.core.step import BlockTables, StepPlan
from testbed.runners.states import RequestStates

_NOTHING: Ints = np.zeros(0, np.int32)
_NO_LINES = _NOTHING.reshape(0, 0)
_MOST_TOP_LOGPROBS = 1 << 22  # in a span's output, which is cut short to bound its memory
_ONE_STEP = layout.HOST_SAMPLING | layout.PREFILLING
_PADDING = np.zeros(1, layout.ROW)
_PADDING["slot"], _PADDING["top_p"], _PADDING["repetition_penalty"] = -1, 1.0, 1.0
_PADDING_WORDS = _PADDING.view(np.int32)


class StagedBatch:
    """Refilled in place for every plan, like the input buffers of a captured graph."""

    tables: BlockTables
    stores: tuple[Any, ...]
    missing_drafts: Ints

    def __init__(self, states: RequestStates, mode: int, graph_sizes: Collection[int] = ()) -> None:
        if any(size < 1 for size in graph_sizes):
            raise InputError(f"graph_sizes must be positive, not {sorted(graph_sizes)}")
        self.states, self._mode, self._sizes = states, mode, sorted(graph_sizes)
        self._largest_graph = max(graph_sizes, default=0)
        self.buffer = buffer = np.repeat(_PADDING, max(len(states.records), self._largest_graph))
        self._first_rows = cache(lambda size: buffer[:size])
        self._words = self.buffer.view(np.int32).reshape(len(self.buffer), -1)
        self._chunks = np.empty(2048, np.int32)
        self.rows, self.chunks, self.drafts = self.buffer[:0], _NOTHING, _NO_LINES
        self.live = self.columns = self.flags = self.top_logprobs = 0
        self.places = self.lines = 1
        self.padded = False

    def stage(self, plan: StepPlan, places: int) -> None:
        states, lines, size = self.states, plan.max_steps * places, len(plan.slots)
        history, lists, drafts = states.history, states.lists, plan.drafts
        flags, used, self.top_logprobs = spans.stage_rows(
            plan.slots, plan.computed, plan.counts, _NOTHING if drafts is None else drafts,
            states.records, history.data, history.extents, self.buffer, self._chunks,
            lines, self._mode,
        )  # fmt: skip
        if flags < 0:
            self._recover(plan, flags, used, lines)
            return StagedBatch.stage(self, plan, places)
        self.stores = states.records, history.data, history.extents, lists.data, lists.extents
        self.tables, self.flags, self.places = plan.tables, flags, places
        self.lines = places if flags & _ONE_STEP else lines
        self.missing_drafts = _NO_LINES
        if self.top_logprobs:
            steps = _MOST_TOP_LOGPROBS // (self.top_logprobs * size * places)
            self.lines = min(self.lines, max(steps, 1) * places)
        self.chunks = self._chunks[:used] if used else _NOTHING
        self.live = self.columns = size
        self.padded = size <= self._largest_graph and not used
        if self.padded:
            size = self._sizes[bisect_left(self._sizes, size)]
            self.clear(self.live, size)
        self.rows = self._first_rows(size)

    def clear(self, start: int, stop: int) -> None:
        """Turn rows into padding: they still hold sequences of an earlier, larger batch."""
        self._words[start:stop] = _PADDING_WORDS  # far faster than assigning records

    def reverse(self) -> None:
        self._words[: self.live] = self._words[: self.live][::-1].copy()

    def add_drafts(self) -> dict[int, list[int]]:
        """Make each row's drafts, which lie after its history, part of its chunk.

        Each further place gets a row that only reads. Returns the rows of each slot's places.
        """
        readers: list[Rows] = []
        rows, sources = self.rows[: self.live], {}
        chunks, used = [self.chunks], len(self.chunks)
        for i, row in enumerate(rows):
            slot, drafts, length = int(row["slot"]), int(row["drafts"]), int(row["length"])
            sources[slot] = [*range(self.live + len(readers), self.live + len(readers) + drafts), i]
            for place in range(drafts):
                readers.append(reader := rows[i : i + 1].copy())
                reader["computed"], reader["count"] = length + place, 0
            if drafts:
                chunks.append(chunk := self.states.tokens(slot, drafts)[row["computed"] :])
                row["count"], row["offset"], row["token"] = len(chunk), used, chunk[-1]
                row["check_end"], used = length, used + len(chunk)
        self.rows, self.chunks = np.concatenate([rows, *readers]), np.concatenate(chunks)
        self.columns, self.padded = len(self.rows), False
        return sources

    def _recover(self, plan: StepPlan, status: int, detail: int, lines: int) -> None:
        if status == layout.NEEDS_CHUNKS:
            self._chunks = np.empty(2 * detail, np.int32)
        elif status == layout.NEEDS_HISTORY:
            self.states.history.reserve(plan.slots, lines)
        else:
            slot, drafts = plan.slots[detail], 0 if plan.drafts is None else plan.drafts[detail]
            raise InvariantError(
                "row_fits_tokens",
                f"slot {slot} has {self.states.history.lengths[slot]} tokens, but is to compute "
                f"{plan.counts[detail]} from {plan.computed[detail]} on, with {drafts} drafts",
            )
