"""A pool's arrays on a GPU, and the queue of commands that its kernel has yet to carry out."""

from __future__ import annotations

from collections.abc import Callable
from struct import Struct

import numpy as np

from kernels_numba import pool_layout as layout
from kernels_numba.cpu.pool_state import State
from testbed.backends.gpu import DeviceArray, Gpu
from testbed.core.pool import ONE_A_STEP, Int32s, Int64s

_QUEUE_WORDS = 1 << 18  # the queue is flushed when it is this long
_WIDE_ROWS = 128  # from here on, a launch for each phase beats one thread block for all
_WIDE_BLOCK = 128
_SMALL_BLOCK = 256  # idle warps still run every scan, so short commands get fewer
_three_words = Struct("3i").pack  # a command's header, or the numbers of one
_END = np.int32(layout.END).tobytes()
_UPDATE = (layout.SHARE, layout.COUNT_DYING, layout.JUDGE_UPDATE, layout.SETTLE)


class DevicePool:
    """Commands name sequences and counts. The kernel works out every new block id by itself.

    Nothing runs before `flush`. Arguments must be in range, and rows distinct: the kernel checks
    only what depends on the state that it keeps.
    """

    def __init__(self, gpu: Gpu, empty: State, stream: int = 0) -> None:
        self.gpu, self._stream = gpu, stream
        self.stream_owner: object = None  # keeps a stream that it was given alive
        self.wide_rows = _WIDE_ROWS
        self.generation = 0  # changes with any address, and then graphs must be captured again
        self._kernel = gpu.kernel("pool", "run_commands")
        self._block_size = int(empty.counters[layout.BLOCK_SIZE])
        counters = empty.counters.copy()
        counters[layout.ARENA_END] = len(empty.tables)
        self._counters = gpu.upload(counters, stream)
        self._blocks = gpu.upload(empty.blocks, stream)
        self._queue = gpu.zeros(len(empty.queue), np.int32, stream)
        self._tickets = gpu.zeros(empty.blocks.shape[1], np.int64, stream)
        self._seqs = gpu.zeros((layout.GPU_SEQ_ROWS, empty.seqs.shape[1]), np.int64, stream)
        self._tables = gpu.zeros(2 * len(empty.tables), np.int32, stream)
        self._commands = gpu.zeros(2 * _QUEUE_WORDS, np.int32, stream)
        self._pending = bytearray()
        self._cuts: list[tuple[int, int]] = []  # (word, rows or 0) where further launches begin
        self._largest = 0  # of the queued commands
        self._bind()

    @property
    def stream(self) -> int:
        return self._stream

    @stream.setter
    def stream(self, stream: int) -> None:
        self.gpu.synchronize(self._stream)
        self._stream = stream
        self._bind()

    def attach(self, seq: int, hits: Int32s, blocks: int, spare: int) -> None:
        self._queue_command(
            layout.ATTACH, len(hits), _words(hits) + _three_words(seq, blocks, spare)
        )

    def extend(
        self,
        seqs: Int32s,
        counts: Int32s,
        steps: int,
        grown: Int32s = ONE_A_STEP,
        commit: bool = True,
    ) -> None:
        payload = _words(seqs) + _words(counts) + _three_words(steps, commit, len(grown) > 0)
        if len(grown):
            payload += _words(grown[:steps])
        self._queue_command(layout.EXTEND, len(seqs), payload)

    def on_rows(self, operation: int, seqs: Int32s, values: Int32s) -> None:
        """TRUNCATE to lengths, or SLIDE past so many blocks. For the latter a row may repeat."""
        self._queue_command(operation, len(seqs), _words(seqs) + _words(values))

    def relink(self, seqs: Int32s, parents: Int32s) -> None:
        self._queue_command(layout.PLAN_UPDATE, len(seqs), _words(seqs) + _words(parents))
        for phase in _UPDATE:
            self._queue_phase(phase, len(seqs))

    def copy_tails(self) -> None:
        self._queue_phase(layout.COPY_TAILS, 0)

    def allocate(self, count: int) -> None:
        self._queue_command(layout.ALLOCATE, count, b"")

    def on_blocks(self, operation: int, blocks: Int32s) -> None:
        """KEY, HOLD, RELEASE_BLOCKS or EVICT."""
        self._queue_command(operation, len(blocks), _words(blocks))

    def repack(self, size: int) -> None:
        """Pack the tables into an arena of `size`: the same as now, or at least twice that."""
        if 2 * size != self._tables.shape[0]:
            self._tables = self._enlarged(self._tables, (2 * size,))
            self._bind()
        self._queue_phase(layout.PLAN_REPACK, 0)
        self._queue_phase(layout.MOVE_TABLES, self._seqs.shape[1])

    def reserve(self, num_seqs: int) -> None:
        self._seqs = self._enlarged(self._seqs, (layout.GPU_SEQ_ROWS, num_seqs))
        self._bind()

    def flush(self) -> None:
        """One upload, and one launch unless an operation was large enough to go wide."""
        if self._pending:
            for launch in self.upload():
                launch()

    def move_commands(self, target: memoryview) -> None:
        """Write the queue to `target`, whose owner uploads it with its own data and then calls
        `launch_at`. A queue that is too long for that is flushed, and leaves an empty list there.
        """
        if self._cuts or len(self._pending) >= len(target):
            self.flush()
        self._pending += _END
        target[: len(self._pending)] = self._pending
        self._pending, self._largest = bytearray(), 0

    def launch_at(self, address: int) -> Callable[[], None]:
        """A launch that carries out the commands at `address`, valid for this `generation`."""
        block = min(_SMALL_BLOCK, self.gpu.max_block)
        return self._kernel.bind(1, block, self._pool, address, stream=self._stream)

    def upload(self) -> list[Callable[[], None]]:
        """Move the queue to the device, and return the launches that carry it out."""
        words = np.frombuffer(self._pending + _END, np.int32)
        cuts, largest = self._cuts, self._largest
        self._pending, self._cuts, self._largest = bytearray(), [], 0
        if len(words) > self._commands.shape[0]:
            self.gpu.synchronize(self._stream)
            self._commands = self.gpu.empty(2 * len(words), np.int32)
            self._bind()
        self.gpu.copy(self._commands.address, words.ctypes.data, words.nbytes, self._stream)
        first = self._launch_small if largest <= _SMALL_BLOCK else self._launch_large
        return [first, *(self._launcher(*c) for c in cuts if words[c[0]] != layout.END)]

    def read_counters(self) -> Int64s:
        self.flush()
        return self.gpu.download(self._counters, self._stream)

    def read_list(self, row: int, count: int) -> Int32s:
        """The first `count` blocks of TAKEN or SOURCES."""
        part = DeviceArray(_rows(self._blocks)[row], (count,), self._blocks.dtype, self._blocks)
        return self.gpu.download(part, self._stream)

    def read_seqs(self) -> Int64s:
        """The rows START, CAPACITY and LENGTH."""
        self.flush()
        shape = (layout.LENGTH + 1, self._seqs.shape[1])
        part = DeviceArray(self._seqs.address, shape, self._seqs.dtype, self._seqs)
        return self.gpu.download(part, self._stream)

    def read_tables(self) -> Int32s:
        self.flush()
        return self.gpu.download(self._tables, self._stream)

    def read_state(self, host: State) -> State:
        """`host` with all that the device keeps read back from it."""
        return host._replace(
            counters=self.read_counters(),
            blocks=self.gpu.download(self._blocks, self._stream),
            queue=self.gpu.download(self._queue, self._stream),
            seqs=self.read_seqs(),
            tables=self.read_tables(),
        )

    def _queue_command(self, operation: int, size: int, payload: bytes) -> None:
        if len(self._pending) > 4 * _QUEUE_WORDS:
            self.flush()
        if size > self._largest:
            self._largest = size
        self._pending += _three_words(operation, size, len(payload) // 4) + payload

    def _queue_phase(self, operation: int, rows: int) -> None:
        wide = rows >= self.wide_rows and operation in layout.WIDE
        if wide:
            self._cut(rows)
        self._pending += _three_words(operation, rows, 0)
        if wide:
            self._cut(0)

    def _cut(self, rows: int) -> None:
        self._pending += _END
        self._cuts.append((len(self._pending) // 4, rows))

    def _launcher(self, word: int, rows: int) -> Callable[[], None]:
        block = min(_WIDE_BLOCK, self.gpu.max_block) if rows else self.gpu.max_block
        grid = min(-(-32 * rows // block), 16 * self.gpu.multiprocessors) if rows else 1
        address = self._commands.address + 4 * word
        return self._kernel.bind(
            grid, block, self._pool, address, stream=self._stream, overlap=word > 0
        )

    def _enlarged(self, old: DeviceArray, shape: tuple[int, ...]) -> DeviceArray:
        self.flush()
        host = self.gpu.download(old, self._stream)
        padding = [(0, new - now) for new, now in zip(shape, host.shape, strict=True)]
        return self.gpu.upload(np.pad(host, padding), self._stream)

    def _bind(self) -> None:
        self.tables_address, self.table_entries = self._tables.address, self._tables.shape[0]
        self.starts_address = _rows(self._seqs)[layout.START]
        self._pool = (
            *_rows(self._blocks),
            *_rows(self._seqs),
            *(part.address for part in (self._counters, self._queue, self._tickets, self._tables)),
            self._blocks.shape[1],
            self._block_size,
            self._seqs.shape[1],
            self._tables.shape[0] // 2,
        )
        self._launch_large = self._launcher(0, 0)
        self._launch_small = self.launch_at(self._commands.address)
        self.generation += 1


def _words(numbers: Int32s) -> bytes:
    return numbers.astype(np.int32, copy=False).tobytes()


def _rows(matrix: DeviceArray) -> range:
    """The address of each row."""
    return range(matrix.address, matrix.address + matrix.nbytes, matrix.nbytes // matrix.shape[0])
