"""The synthetic model on both GPU back ends: a plan is a few graph replays and one wait.

The upload, the pool's kernel, the model and the sampler all go to one stream, so a graph's buffers
are never written out of order with a replay.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from kernels_numba import batch_layout as layout
from kernels_numba.cpu.packing import measure_lists, pack_lists, pack_plan
from testbed.backends.gpu import DeviceArray, Launch
from testbed.backends.gpu_kv import GpuKv, Staging
from testbed.backends.gpu_sampling import GpuSampler
from testbed.backends.uploaded_tables import UploadedTables
from testbed.core.batch import EMBEDDING_SIZE, Batch, LogitShape
from testbed.core.outputs import StepLogprobs
from testbed.core.plan import Floats, Ints, Lane
from testbed.core.step import BlockTables

_ROW_BYTES = layout.ROW.itemsize
# The input is its own length, the pool's commands, the kernels' progress, the rows and their lists,
# drafts and chunks.
_COMMANDS_AT, _PROGRESS_AT, _ROWS_AT = 1, 1024, 1028
_UPLOAD_THREADS = 4096  # the input has at least so many words
_REPORT_WORDS = 2  # before the checksums
_WITH_LISTS = layout.EDITS | layout.STOPS | layout.LOGPROBS
_FILTERS = "temperature", "top_k", "top_p", "min_p", "seed", "position"
_HISTORY = "history_len", "prompt_len", "no_repeat_ngram_size", "min_tokens"
_PENALTIES = "repetition_penalty", "presence_penalty", "frequency_penalty"
_LOGITS_A_THREAD = 16
_MOST_LINES_A_GRAPH = 8  # longer graphs take more time to capture than they save
_LINES_BETWEEN_LOOKS = 32  # where a row may stop: the lines after that are launched in vain
_NO_LISTS = (0, 0, 0, 0, 0)


class _Shape(NamedTuple):
    """All that the arguments of a batch's launches depend on."""

    size: int
    variants: int  # a bit for each launch of the sampler
    widths: tuple[int, ...]  # of the history, bias, end tokens, stops and mask
    top: int  # how many top logprobs; -1 without any logprobs


@dataclass(slots=True)
class _Launches:
    start: list[Launch]  # upload, and update the pool
    prefill: Launch
    line: list[Launch]  # decode, fill logits, and sample
    finish: Launch
    line_words: int
    lists_at: int  # in the input
    drafts_at: int
    most_lines: int  # for which the output has room
    start_graphs: dict[bool, Launch] = field(default_factory=dict)  # by whether it prefills
    line_graphs: dict[tuple[int, bool], Launch] = field(default_factory=dict)


class GpuModel(GpuKv):
    def __init__(self, shape: LogitShape, *sizes: Any) -> None:
        super().__init__(*sizes)
        self._shape, self._sampler = shape, GpuSampler(self.gpu.name)
        self._new_input(4 * _UPLOAD_THREADS)
        self.output = Staging(self.gpu, 4096)
        self._logits = self.gpu.empty((1, shape.vocab), np.float32)
        self._launches: dict[tuple[Any, ...], _Launches] = {}  # by `_Shape`
        self._tables: BlockTables | None = None
        self._device_tables: Any = None
        self._generation = -1
        self.last_lines = (0, 0, 0)  # where they begin in the output, how many, and their words

    def run(self, batch: Batch) -> tuple[Ints, StepLogprobs | None]:
        if batch.tables is not self._tables:
            self._adopt(batch.tables)
        launches = self._stage(batch)
        self._start(launches, len(batch.chunks) > 0)
        lines, report = batch.lines, self.output.host
        may_stop = batch.flags & (layout.STOPS | layout.EDITS)
        launched = halted = 0
        while launched < lines and not halted:
            more = min(lines - launched, _LINES_BETWEEN_LOOKS) if may_stop else lines
            self._launch(launches, more)
            launched += more
            self.gpu.synchronize(self.stream)
            done, halted = report.item(0), report.item(1)
        size, words, columns = len(batch.rows), launches.line_words, batch.columns
        first = _REPORT_WORDS + size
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
        wrong = self.host.check(batch, self.output.host[_REPORT_WORDS:])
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
        self._commands = self.input.host[_COMMANDS_AT:_PROGRESS_AT].view(np.uint8).data

    def _stage(self, batch: Batch) -> _Launches:
        """Fill the host's side of the input."""
        rows, flags, widths, top = batch.rows, batch.flags, _NO_LISTS, -1
        if flags & _WITH_LISTS:
            widths = tuple(map(_rounded, measure_lists(rows, batch.lines)))  # type: ignore[assignment]
            top = batch.top_logprobs if flags & layout.LOGPROBS else -1
        shape = len(rows), flags // layout.FIRST_VARIANT, widths, top
        self.host.read_chunk_windows(batch)
        launches, words = self._launches.get(shape), 0
        while True:
            if launches and batch.lines <= launches.most_lines:
                words = pack_plan(
                    self.input.host, _PROGRESS_AT, rows, batch.places,
                    launches.drafts_at, batch.drafts, batch.chunks,
                )  # fmt: skip
                if words <= len(self.input.host):
                    break
            launches = self._prepare(_Shape(*shape), words, batch.lines)
        self._device_tables.move_commands(self._commands)
        if self._generation != self._device_tables.generation:
            launches = self._prepare(_Shape(*shape), words, batch.lines)
        if flags & _WITH_LISTS:
            host, lists_at = self.input.host, launches.lists_at
            packed = host[_ROWS_AT:lists_at].view(layout.ROW)
            pack_lists(packed, flags, *batch.stores[1:], widths, host[lists_at:])
        return launches

    def _prepare(self, shape: _Shape, input_words: int, lines: int) -> _Launches:
        """Launches are bound to the buffers and the tables, and go when any of those moves."""
        gpu, before = self.gpu, (self.input, self.output, self._logits, self._generation)
        output_words = _REPORT_WORDS + shape.size + (lines + layout.VARIANTS) * _line_words(shape)
        if input_words > len(self.input.host):
            self._new_input(4 * input_words)
        if output_words > len(self.output.host):
            self.output = Staging(gpu, 4 * output_words)
        if shape.size > self._logits.shape[0]:
            self._logits = gpu.empty((_rounded(shape.size), self._shape.vocab), np.float32)
        self._generation = self._device_tables.generation
        if before != (self.input, self.output, self._logits, self._generation):
            self._launches.clear()
        if shape not in self._launches:
            self._launches[shape] = self._bind(shape)
        return self._launches[shape]

    def _bind(self, shape: _Shape) -> _Launches:
        gpu, tables, size, vocab = self.gpu, self._device_tables, shape.size, self._shape.vocab
        lists_at = _ROWS_AT + size * _ROW_BYTES // 4
        drafts_at = lists_at + size * (sum(shape.widths) + shape.widths[1])
        uploaded, output = self.input.device.address, self.output.device.address
        commands, progress, rows, lists, drafts = (
            uploaded + 4 * at for at in (_COMMANDS_AT, _PROGRESS_AT, _ROWS_AT, lists_at, drafts_at)
        )
        words, (history, bias, ends, _, _) = _line_words(shape), shape.widths
        lines = output + 4 * (_REPORT_WORDS + size)
        drawn = output + self.output.device.nbytes - 4 * layout.VARIANTS * words  # at the far end
        # The kernels' structs of these names.
        cache = (
            self.kv.address, tables.tables_address, tables.starts_address, self.groups.address,
            self.groups.shape[0], self.host.block_size, tables.table_entries, self.kv.shape[0] - 1,
        )  # fmt: skip
        batch = (
            progress, rows, size, lists, (drafts_at - lists_at) // size, history + 2 * bias + ends,
            drafts, drawn, lines, words // size, max(shape.top, 0),
        )  # fmt: skip
        most, wide = min(256, gpu.max_block), min(512, gpu.max_block)
        filling, decoding = (min(most, -(-items // 32) * 32) for items in (vocab, size))
        parts = -(-vocab // (filling * _LOGITS_A_THREAD))
        fill = rows, tuple(self._shape), parts, self._logits.address
        line = [
            self._kernel("decode", 1, decoding, cache, batch, overlap=True),
            self._kernel("fill_logits", size * parts, filling, *fill, overlap=True),
        ]
        for variant in range(layout.VARIANTS):
            # Rows without logprobs join those with raw ones, as `pack_lists` says.
            joins = variant % 3 == 0 and shape.variants >> variant + layout.RAW_LOGPROBS & 1
            if shape.variants >> variant & 1 and not joins:
                line.append(
                    self._bind_sampler(shape, variant, rows, lists, drawn + 4 * variant * words)
                )
        report, copiers = self.output.host_address, 1 if gpu.simulated else _UPLOAD_THREADS // wide
        upload = self._kernel("upload", copiers, wide, self.input.host_address, uploaded)
        return _Launches(
            [upload, tables.launch_at(commands)],
            self._kernel("prefill", size, wide, cache, batch),
            line,
            self._kernel("finish", size, gpu.max_block, cache, batch, report, overlap=True),
            words,
            lists_at,
            drafts_at,
            most_lines=(drawn - lines) // (4 * words),
        )

    def _bind_sampler(
        self, shape: _Shape, variant: int, rows: int, lists: int, drawn: int
    ) -> Launch:
        size, (history, bias, ends, stops, mask) = shape.size, shape.widths
        columns = (*_FILTERS, *_HISTORY, *_PENALTIES) if history else _FILTERS
        given: dict[str, Any] = {
            name: (rows + 4 * layout.word_of(name), _ROW_BYTES) for name in columns
        }
        widths = {"history": history, "bias_tokens": bias, "bias_values": bias, "end_tokens": ends}
        widths |= {"stops": stops, "allowed_bitmask": mask}
        stride = 4 * sum(widths.values())
        for (name, width), end in zip(widths.items(), accumulate(widths.values()), strict=True):
            if width and name != "stops":
                used = -(-self._shape.vocab // 32) if name == "allowed_bitmask" else width
                given[name] = lists + 4 * (end - width), stride, used
        if variant >= 3:
            given["filter_order"] = "joint"
        if kind := (None, "raw", "processed")[variant % 3]:
            given |= {"logprobs": kind, "logprobs_at": drawn + 4 * size}
            if shape.top:
                given |= {"top_logprobs": shape.top, "top_tokens_at": drawn + 8 * size}
                given["top_logprobs_at"] = drawn + 4 * size * (2 + shape.top)
        return self._sampler.bind(
            self._logits.address, size, self._shape.vocab, drawn, self.stream, **given
        )

    def _start(self, launches: _Launches, prefills: bool) -> None:
        """This graph is short, so the device is at work while the host launches the lines."""
        if prefills not in launches.start_graphs:
            work = launches.start + [launches.prefill] * prefills
            launches.start_graphs[prefills] = self.gpu.capture(self.stream, _in_turn(work))
        launches.start_graphs[prefills]()

    def _launch(self, launches: _Launches, lines: int) -> None:
        """Lines go as graphs: the host takes longer to launch one than the device to run it."""
        while lines:
            run = lines if lines < _MOST_LINES_A_GRAPH else _MOST_LINES_A_GRAPH
            lines -= run
            key = run, not lines
            if key not in launches.line_graphs:
                work = launches.line * run + [launches.finish] * (not lines)
                launches.line_graphs[key] = self.gpu.capture(self.stream, _in_turn(work))
            launches.line_graphs[key]()

    def _part_of_logits(self, row: int, shape: tuple[int, ...]) -> DeviceArray:
        address = self._logits.address + 4 * row * self._shape.vocab
        return DeviceArray(address, shape, self._logits.dtype, self._logits)


def _in_turn(launches: list[Launch]) -> Launch:
    def enqueue() -> None:
        for launch in launches:
            launch()

    return enqueue


def _rounded(count: int) -> int:
    """Up to a power of two, so that few shapes need graphs."""
    return 1 << (count - 1).bit_length() if count else 0


def _line_words(shape: _Shape) -> int:
    return shape.size * (1 if shape.top < 0 else 2 + 2 * shape.top)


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
