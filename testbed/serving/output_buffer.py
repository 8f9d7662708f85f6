"""The output of every open sequence, and the gaps between its chunks, at no cost in Python."""

from dataclasses import dataclass
from struct import Struct
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kernels_numba.cpu.jit import jit
from testbed.core.outputs import StepLogprobs
from testbed.core.plan import Floats, Ints, Sampling
from testbed.core.records import Recorder
from testbed.core.token_store import CAPACITY, LENGTH, START, TokenStore

# The state of a row. A token takes WIDTH words: itself, its logprob, the top tokens and theirs.
_WIDTH, _INTERVAL, _UNSENT, _FIRST_NS, _LAST_NS = range(5)
_STATE = Struct("5q")
_FEWEST_GAPS, _MOST_GAPS = 1 << 8, 1 << 16  # the buffer grows, so that a tiny run stays cheap
_RESERVED = 4096  # words at most for a new output, which spares most from moving as they grow


@dataclass(slots=True)
class Output:
    tokens: Ints
    first_ns: int  # -1 without a token
    logprobs: Floats | None = None
    top_tokens: Ints | None = None  # [tokens, n], padded with -1
    top_logprobs: Floats | None = None


NO_OUTPUT = Output(np.zeros(0, np.int32), -1)


class OutputBuffer:
    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self._row_of = np.full(64, -1, np.int32)  # by handle
        self._rows = self._row_of.data  # the same, with quicker access to single numbers
        self._free_rows: list[int] = []
        self._state = np.zeros((0, 5), np.int64)
        self._fields = self._state.data
        self._words = TokenStore(0)
        # Nanoseconds, and how many such gaps. The first entry counts the others.
        self._gaps = np.zeros((_FEWEST_GAPS, 2), np.int64)

    def open(self, handle: int, sampling: Sampling, max_tokens: int, interval: int) -> None:
        if not self._free_rows:
            old, new = len(self._state), 2 * len(self._state) + 16
            self._state = np.resize(self._state, (new, 5))
            self._fields = self._state.data
            self._words.grow(new)
            self._free_rows += range(new - 1, old - 1, -1)
        if handle >= len(self._rows):
            self._row_of = np.concatenate([self._row_of, np.full(handle + 1, -1, np.int32)])
            self._rows = self._row_of.data
        self._rows[handle] = row = self._free_rows.pop()
        width = 2 + 2 * sampling.top_logprobs if sampling.logprobs else 1
        _STATE.pack_into(self._fields, row * _STATE.size, width, interval, 0, -1, -1)
        self._words.clear(row, max_tokens * width if max_tokens * width < _RESERVED else _RESERVED)

    def append(
        self,
        handles: NDArray[np.int64],
        tokens: Ints,
        logprobs: StepLogprobs | None,
        ends_ns: NDArray[np.int64],
    ) -> None:
        """Take the lines of the steps that end at `ends_ns`. Handles that are not open get none."""
        words = self._words
        bits = logprobs and tuple(part.view(np.int32) for part in logprobs)
        while _append(
            self._row_of, self._state, words.data, words.extents, self._gaps,
            handles, tokens, ends_ns, bits,
        ):  # fmt: skip
            self._make_room(handles, tokens)

    def _make_room(self, handles: NDArray[np.int64], tokens: Ints) -> None:
        if self._gaps[0, 0] + tokens.size + len(self._state) >= len(self._gaps):
            self.flush(tokens.size)
        rows = self._row_of[handles[handles < len(self._row_of)]]
        rows = rows[rows >= 0]
        self._words.reserve(rows, len(tokens) * int(self._state[rows, _WIDTH].max(initial=1)))

    def logprobs(self, handle: int, start: int, stop: int) -> list[float]:
        if start == stop:
            return []
        row = self._row_of.item(handle)
        words = self._words.get(row).reshape(-1, self._state.item(row, _WIDTH))
        return words[start:stop, 1].view(np.float32).tolist()

    def close(self, handle: int, now_ns: int | None) -> Output:
        """Returns the whole output. The final chunk goes out at `now_ns`, if there is one."""
        row = self._rows[handle] if handle < len(self._rows) else -1
        if row < 0:
            return NO_OUTPUT
        self._rows[handle] = -1
        self._free_rows.append(row)
        width, _, unsent, first_ns, last_ns = _STATE.unpack_from(self._fields, row * _STATE.size)
        if unsent and last_ns >= 0 and now_ns is not None:
            if self._gaps[0, 0] + 1 == len(self._gaps):
                self.flush()
            _count_gap(self._gaps, now_ns - last_ns, 1)
        words = self._words.get(row).copy()
        if width == 1:
            return Output(words, first_ns)
        items, top = words.reshape(-1, width), width // 2 + 1
        floats = items.view(np.float32)
        return Output(items[:, 0].copy(), first_ns, floats[:, 1], items[:, 2:top], floats[:, top:])

    def is_empty(self) -> bool:
        return len(self._free_rows) == len(self._state)

    def flush(self, room: int = 0) -> None:
        self.recorder.add_gaps(self._gaps[1 : 1 + self._gaps[0, 0]])
        size = min(4 * len(self._gaps), _MOST_GAPS)
        self._gaps = np.zeros((max(size, 2 * (room + len(self._state))), 2), np.int64)


@jit(_nrt=False, nogil=False)
def _count_gap(gaps: Any, gap_ns: int, count: int) -> None:
    last = gaps[0, 0]
    if not last or gaps[last, 0] != gap_ns:
        gaps[0, 0] = last = last + 1
        gaps[last, 0] = gap_ns
    gaps[last, 1] += count


@jit(_nrt=False, nogil=False)
def _put_logprobs(item: Any, bits: Any, line: int, column: int) -> None:
    for word in range(1, len(item)):
        item[word] = -1  # no token, and the bits of a NaN
    if bits is None:
        return
    sampled, top_tokens, top_logprobs = bits
    if line < len(sampled):
        item[1], top = sampled[line, column], len(item) // 2 - 1
        for i in range(min(top, top_tokens.shape[2])):
            item[2 + i] = top_tokens[line, column, i]
            item[2 + top + i] = top_logprobs[line, column, i]


@jit(_nrt=False, nogil=False)
def _append(
    row_of: Any,
    state: Any,
    data: Any,
    extents: Any,
    gaps: Any,
    handles: Any,
    tokens: Any,
    ends_ns: Any,
    bits: Any,  # of the logprobs, or None
) -> bool:
    """True, with nothing changed, if it may lack the room."""
    for handle in handles:
        row = row_of[handle] if handle < len(row_of) else -1
        room = extents[CAPACITY, row] - extents[LENGTH, row] if row >= 0 else 0
        if row >= 0 and len(tokens) * state[row, _WIDTH] > room:
            return True
    if gaps[0, 0] + tokens.size >= len(gaps):
        return True
    lines = len(tokens) // len(ends_ns)
    steady = failed = 0  # rows with a chunk in every step, whose later gaps are the steps
    for column, handle in enumerate(handles):
        row = row_of[handle] if handle < len(row_of) else -1
        if row < 0 or tokens[0, column] < 0:
            continue
        width, interval, unsent = state[row, _WIDTH], state[row, _INTERVAL], state[row, _UNSENT]
        at, last = extents[START, row] + extents[LENGTH, row], state[row, _LAST_NS]
        for step, now in enumerate(ends_ns):
            for line in range(step * lines, (step + 1) * lines):
                if tokens[line, column] < 0:
                    break
                data[at] = tokens[line, column]
                if width > 1:
                    _put_logprobs(data[at : at + width], bits, line, column)
                at, unsent = at + width, unsent + 1
            # The first token goes out at once, and then a chunk for each interval.
            if interval and (last < 0 or unsent >= interval):
                if last >= 0 and (interval > 1 or step == 0):
                    _count_gap(gaps, now - last, 1)
                unsent, last = 0, now
        steady += interval == 1
        failed += interval == 1 and tokens[len(tokens) - lines, column] < 0
        extents[LENGTH, row] = at - extents[START, row]
        state[row, _UNSENT], state[row, _LAST_NS] = unsent, last
        if state[row, _FIRST_NS] < 0:
            state[row, _FIRST_NS] = ends_ns[0]
    for step in range(1, len(ends_ns) if steady else 0):
        count = steady - failed if step == len(ends_ns) - 1 else steady
        if count:
            _count_gap(gaps, ends_ns[step] - ends_ns[step - 1], count)
    return False
