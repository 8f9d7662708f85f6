"""The output of every open sequence, and the gaps between its chunks, at no cost in Python."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kernels_numba.cpu.jit import jit
from testbed.core.outputs import StepLogprobs
from testbed.core.plan import Floats, Ints, Sampling
from testbed.core.records import Recorder
from testbed.core.token_store import CAPACITY, LENGTH, START, TokenStore

# The state of a row. A token takes WIDTH words: itself, its logprob, the top tokens and theirs.
_WIDTH, _INTERVAL, _UNSENT, _FIRST_NS, _LAST_NS = range(5)
_NEEDS_ROOM = -1
_GAPS = 1 << 16
_NO_LOGPROBS = (np.zeros((0, 0), np.int32), *np.zeros((2, 0, 0, 0), np.int32))


class Output(NamedTuple):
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
        self._free_rows: list[int] = []
        self._state = np.zeros((0, 5), np.int64)
        self._words = TokenStore(0)
        self._gaps = np.empty((_GAPS, 2), np.int64)  # nanoseconds, and how many such gaps
        self._filled = 0

    def open(self, handle: int, sampling: Sampling, interval: int) -> None:
        if not self._free_rows:
            old, new = len(self._state), 2 * len(self._state) + 16
            self._state = np.resize(self._state, (new, 5))
            self._words.grow(new)
            self._free_rows += range(new - 1, old - 1, -1)
        if handle >= len(self._row_of):
            self._row_of = np.concatenate([self._row_of, np.full(handle + 1, -1, np.int32)])
        self._row_of[handle] = row = self._free_rows.pop()
        width = 2 + 2 * sampling.top_logprobs if sampling.logprobs else 1
        self._state[row] = (width, interval, 0, -1, -1)
        self._words.lengths[row] = 0

    def append(
        self,
        handles: NDArray[np.int64],
        tokens: Ints,
        logprobs: StepLogprobs | None,
        ends_ns: NDArray[np.int64],
    ) -> None:
        """Take the lines of the steps that end at `ends_ns`. Handles that are not open get none."""
        words = self._words
        if self._filled + tokens.size > len(self._gaps):
            self.flush(room=tokens.size)
        parts = [part.view(np.int32) for part in logprobs] if logprobs else _NO_LOGPROBS
        while (filled := _append(
            self._row_of, self._state, words.data, words.extents, self._gaps, self._filled,
            handles, tokens, ends_ns, *parts,
        )) == _NEEDS_ROOM:  # fmt: skip
            rows = self._row_of[handles[handles < len(self._row_of)]]
            rows = rows[rows >= 0]
            words.reserve(rows, len(tokens) * int(self._state[rows, _WIDTH].max()))
        self._filled = filled

    def logprobs(self, handle: int, start: int, stop: int) -> list[float]:
        if start == stop:
            return []
        row = self._row_of.item(handle)
        words = self._words.get(row).reshape(-1, self._state.item(row, _WIDTH))
        return words[start:stop, 1].view(np.float32).tolist()

    def close(self, handle: int, now_ns: int | None) -> Output:
        """Returns the whole output. The final chunk goes out at `now_ns`, if there is one."""
        row = self._row_of.item(handle) if handle < len(self._row_of) else -1
        if row < 0:
            return NO_OUTPUT
        self._row_of[handle] = -1
        self._free_rows.append(row)
        width, _, unsent, first_ns, last_ns = self._state[row].tolist()
        if unsent and last_ns >= 0 and now_ns is not None:
            if self._filled == len(self._gaps):
                self.flush()
            self._gaps[self._filled] = now_ns - last_ns, 1
            self._filled += 1
        words = self._words.get(row).copy()
        if width == 1:
            return Output(words, first_ns)
        items, top = words.reshape(-1, width), width // 2 + 1
        floats = items.view(np.float32)
        return Output(items[:, 0].copy(), first_ns, floats[:, 1], items[:, 2:top], floats[:, top:])

    def is_empty(self) -> bool:
        return len(self._free_rows) == len(self._state)

    def flush(self, room: int = 0) -> None:
        self.recorder.add_gaps(self._gaps[: self._filled])
        self._filled = 0
        if room > len(self._gaps):
            self._gaps = np.empty((2 * room, 2), np.int64)


@jit(_nrt=False, nogil=False)
def _append(
    row_of: Any,
    state: Any,
    data: Any,
    extents: Any,
    gaps: Any,
    filled: int,
    handles: Any,
    tokens: Any,
    ends_ns: Any,
    logprobs: Any,
    top_tokens: Any,
    top_logprobs: Any,
) -> int:
    """Returns how many entries `gaps` has now."""
    for handle in handles:
        row = row_of[handle] if handle < len(row_of) else -1
        room = extents[CAPACITY, row] - extents[LENGTH, row] if row >= 0 else 0
        if row >= 0 and len(tokens) * state[row, _WIDTH] > room:
            return _NEEDS_ROOM
    lines = len(tokens) // len(ends_ns)
    for step, now in enumerate(ends_ns):
        for column, handle in enumerate(handles):
            row = row_of[handle] if handle < len(row_of) else -1
            if row < 0 or tokens[step * lines, column] < 0:
                continue
            width = state[row, _WIDTH]
            for line in range(step * lines, (step + 1) * lines):
                if tokens[line, column] < 0:
                    break
                at = extents[START, row] + extents[LENGTH, row]
                data[at] = tokens[line, column]
                if width > 1:
                    known, top = line < len(logprobs), width // 2 - 1
                    data[at + 1] = logprobs[line, column] if known else -1  # the bits of a NaN
                    for i in range(top):
                        listed = known and i < top_tokens.shape[2]
                        data[at + 2 + i] = top_tokens[line, column, i] if listed else -1
                        data[at + 2 + top + i] = top_logprobs[line, column, i] if listed else -1
                extents[LENGTH, row] += width
                state[row, _UNSENT] += 1

            # The first token goes out at once, and then a chunk for each interval.
            interval, last = state[row, _INTERVAL], state[row, _LAST_NS]
            if state[row, _FIRST_NS] < 0:
                state[row, _FIRST_NS] = now
            if interval and (last < 0 or state[row, _UNSENT] >= interval):
                state[row, _UNSENT], state[row, _LAST_NS] = 0, now
                if last >= 0 and filled and gaps[filled - 1, 0] == now - last:
                    gaps[filled - 1, 1] += 1
                elif last >= 0:
                    gaps[filled, 0], gaps[filled, 1] = now - last, 1
                    filled += 1
    return filled
