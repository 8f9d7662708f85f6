"""The synthetic model on both GPU back ends: a plan is a few graph replays and one wait.

The upload, the pool's kernel, the model and the sampler all go to one stream, so a graph's buffers
are never written out of order with a replay.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from kernels_numba import batch_layout as layout
from kernels_numba.cpu.packing import measure_lists, pack_lists, pack_plan
from testbed.backends.gpu import DeviceArray
from testbed.backends.gpu_graphs import (
    COMMANDS_AT,
    PROGRESS_AT,
    REPORT_WORDS,
    ROWS_AT,
    UPLOAD_THREADS,
    Buffers,
    Graphs,
    Shape,
)
from testbed.backends.gpu_kv import GpuKv, Staging
from testbed.backends.uploaded_tables import UploadedTables
from testbed.core.batch import EMBEDDING_SIZE, Batch, LogitShape
from testbed.core.outputs import StepLogprobs
from testbed.core.plan import Floats, Ints, Lane
from testbed.core.step import BlockTables

_WITH_LISTS = layout.EDITS | layout.STOPS | layout.LOGPROBS
_LINES_BETWEEN_LOOKS = 32  # where a row may stop: the lines after that are launched in vain
_NO_LISTS = (0, 0, 0, 0, 0)


class GpuModel(GpuKv):
    def __init__(self, shape: LogitShape, *sizes: Any) -> None:
        super().__init__(*sizes)
        self._shape = shape
        self._new_input(4 * UPLOAD_THREADS)
        self.output = Staging(self.gpu, 4096)
        self._logits = self.gpu.empty((1, shape.vocab), np.float32)
        self._graphs: dict[tuple[Any, ...], Graphs] = {}  # by `Shape`
        self._tables: BlockTables | None = None
        self._device_tables: Any = None
        self._generation = -1
        self.last_lines = (0, 0, 0)  # where they begin in the output, how many, and their words

    def run(self, batch: Batch) -> tuple[Ints, StepLogprobs | None]:
        if batch.tables is not self._tables:
            self._adopt(batch.tables)
        graphs = self._stage(batch)
        graphs.start(len(batch.chunks) > 0)
        lines, report = batch.lines, self.output.host
        may_stop = batch.flags & (layout.STOPS | layout.EDITS)
        launched = halted = 0
        while launched < lines and not halted:
            more = min(lines - launched, _LINES_BETWEEN_LOOKS) if may_stop else lines
            graphs.run_lines(more)
            launched += more
            self.gpu.synchronize(self.stream)
            done, halted = report.item(0), report.item(1)
        size, words, columns = len(batch.rows), graphs.line_words, batch.columns
        first = REPORT_WORDS + size
        self.last_lines = first, done, words
        out = report[first : first + done * words].reshape(done, words)
        if words == size:
            return out[:, :columns].copy(), None
        top = out[:, 2 * size :].reshape(done, 2, size, batch.top_logprobs)[:, :, :columns]
        sampled, values = out[:, size : size + columns].copy(), top[:, 1].copy()
        logprobs = StepLogprobs(sampled.view(np.float32), top[:, 0].copy(), values.view(np.float32))
        return out[:, :columns].copy(), logprobs

    def logits(self, batch: Batch, wanted: Sequence[int]) -> Any:
        logits = self._part_of_logits(0, (len(batch.rows), self._shape.vocab))
        if self.gpu.name != "cupy" or self.gpu.simulated:
            return self.gpu.download(logits, self.stream)
        import cupy

        return cupy.asarray(logits)

    def embedding(self, batch: Batch, row: int) -> Floats:
        part = self._part_of_logits(row, (min(EMBEDDING_SIZE, self._shape.vocab),))
        return self.gpu.download(part, self.stream)

    def check(self, batch: Batch) -> tuple[int, int, int] | None:
        wrong = self.host.check(batch, self.output.host[REPORT_WORDS:])
        if wrong:  # a checksum does not say where
            self.host.kv[:] = self.gpu.download(self.kv, self.stream)
            return self.host.check(batch) or wrong
        return None

    def lane(self, host: Lane, on_device: Callable[[], bool]) -> Lane:
        return GpuLane(self, host, on_device)

    def _adopt(self, tables: BlockTables) -> None:
        """A pool of ours has tables on the device, whose updates then go to this stream."""
        if device := getattr(tables, "device", None):
            device.stream, device.stream_owner = self.stream, self._stream_owner
        self._device_tables = device or UploadedTables(self.gpu, tables, self.stream)
        self._tables, self._generation = tables, -1

    def _new_input(self, words: int) -> None:
        self.input = Staging(self.gpu, words)
        self._commands = self.input.host[COMMANDS_AT:PROGRESS_AT].view(np.uint8).data

    def _stage(self, batch: Batch) -> Graphs:
        """Fill the host's side of the input."""
        rows, flags, widths, top = batch.rows, batch.flags, _NO_LISTS, -1
        if flags & _WITH_LISTS:
            widths = tuple(map(_rounded, measure_lists(rows, batch.lines)))  # type: ignore[assignment]
            top = batch.top_logprobs if flags & layout.LOGPROBS else -1
        shape = len(rows), flags // layout.FIRST_VARIANT, widths, top
        graphs, tokens = self._graphs.get(shape), batch.drafts.size + len(batch.chunks)
        if graphs is None or tokens > graphs.most_tokens or batch.lines > graphs.most_lines:
            graphs = self._make_room(Shape(*shape), tokens, batch.lines)
        self._device_tables.move_commands(self._commands)
        if self._generation != self._device_tables.generation:
            graphs = self._make_room(Shape(*shape), tokens, batch.lines)

        self.host.read_chunk_windows(batch)
        host, drafts_at = self.input.host, graphs.drafts_at
        pack_plan(host, PROGRESS_AT, rows, batch.places, drafts_at, batch.drafts, batch.chunks)
        if flags & _WITH_LISTS:
            packed = host[ROWS_AT : graphs.lists_at].view(layout.ROW)
            pack_lists(packed, flags, *batch.stores[1:], widths, host[graphs.lists_at :])
        return graphs

    def _make_room(self, shape: Shape, tokens: int, lines: int) -> Graphs:
        before = self.input, self.output, self._logits, self._generation
        if shape.drafts_at + tokens > len(self.input.host):
            self._new_input(4 * (shape.drafts_at + tokens))
        if shape.output_words(lines) > len(self.output.host):
            self.output = Staging(self.gpu, 4 * shape.output_words(lines))
        if shape.size > self._logits.shape[0]:
            self._logits = self.gpu.empty((_rounded(shape.size), self._shape.vocab), np.float32)
        buffers, tables = Buffers(self.input, self.output, self._logits), self._device_tables
        self._generation = tables.generation
        if before != (*buffers, self._generation):
            self._graphs.clear()
        if shape not in self._graphs:
            self._graphs[shape] = Graphs(self, self._shape, buffers, tables, shape)
        return self._graphs[shape]

    def _part_of_logits(self, row: int, shape: tuple[int, ...]) -> DeviceArray:
        address = self._logits.address + 4 * row * self._shape.vocab
        return DeviceArray(address, shape, self._logits.dtype, self._logits)


def _rounded(count: int) -> int:
    """Up to a power of two, so that few shapes need graphs."""
    return 1 << (count - 1).bit_length() if count else 0


class GpuLane:
    """A dispatch worker's own stream and pinned buffer. Workers share neither."""

    def __init__(self, model: GpuModel, host: Lane, on_device: Callable[[], bool]) -> None:
        self._model, self._host, self._on_device = model, host, on_device
        self.stream = model.gpu.new_stream()
        self._pinned = model.gpu.pinned(1024, np.int32)
        self._close = weakref.finalize(self, model.gpu.close_stream, self.stream)
        self._close.atexit = False

    def read(self, column: int) -> Ints:
        model = self._model
        if not self._on_device():
            return self._host.read(column)
        first, lines, words = model.last_lines
        end = first + lines * words
        if end > len(self._pinned):
            self._pinned = model.gpu.pinned(2 * end, np.int32)
        model.gpu.order_after(self.stream, model.stream)
        model.gpu.copy(self._pinned.ctypes.data, model.output.device.address, 4 * end, self.stream)
        model.gpu.synchronize(self.stream)
        return self._pinned[first + column : end : words].copy()

    def close(self) -> None:
        self._close()
