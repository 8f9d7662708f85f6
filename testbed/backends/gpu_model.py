"""The synthetic model on both GPU back ends: a span is one upload, launches and one readback.

Uploads, the pool's kernel, the model, the sampler and graph replays all go to one stream, so a
graph's buffers are never written out of order with a replay.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from testbed.backends.gpu import DeviceArray, Gpu, Launch
from testbed.backends.gpu_sampling import GpuSampler
from testbed.backends.mirrored_pool import MirroredPool
from testbed.core.batch import EMBEDDING_SIZE, ROW, Batch, LogitShape
from testbed.core.plan import NO_TOKEN, Floats, Ints, Lane

_ROW_WORDS = ROW.itemsize // 4
_PARAMETERS = {
    name: dict(ROW.fields or ())[name][1]  # its offset in a row
    for name in ("temperature", "top_k", "top_p", "min_p", "seed", "position")
}
_LOGITS_A_THREAD = 4
_MOST_STEPS_A_GRAPH = 16


class _Staging:
    """Pinned words and as many on the device. Use the pinned ones only while the stream is idle."""

    def __init__(self, gpu: Gpu, words: int) -> None:
        self.host = gpu.pinned(words, np.int32)
        self.device = gpu.empty(words, np.int32)
        self.host_address = self.host.ctypes.data


@dataclass
class _Launches:
    """The launches of one batch size, bound to the present buffers."""

    prefill: Launch
    decode: Launch
    fill_logits: Launch
    sample: Launch | None = None
    graphs: dict[tuple[int, bool], Launch] = field(default_factory=dict)


class GpuModel:
    def __init__(self, shape: LogitShape, pool: MirroredPool) -> None:
        self._shape, self._pool, self._device_pool = shape, pool, pool.device
        self.gpu = gpu = pool.device.gpu
        self.stream = pool.device.stream = gpu.new_stream()
        weakref.finalize(pool.device, gpu.close_stream, self.stream).atexit = False
        self._sampler = GpuSampler(gpu.name)
        self.kv = gpu.zeros(pool.num_blocks * pool.block_size + 1, np.uint32, self.stream)
        self.input, self.output = _Staging(gpu, 4096), _Staging(gpu, 64)
        self._logits = gpu.empty((1, shape.vocab), np.float32)
        self._launches: dict[int, _Launches] = {}
        self._bound_tables = (-1, -1)
        self._span = (0, 0)  # steps and rows

    def run_steps(self, batch: Batch, steps: int) -> Ints:
        size = len(batch.rows)
        if (steps + 1) * size > len(self.output.host):
            self.output = _Staging(self.gpu, 8 * (steps + 1) * size)
            self._launches.clear()
        if batch.padded:
            self._device_pool.stage()
        else:
            self._device_pool.flush()
        launches = self._upload(batch)
        launches.sample = launches.sample or self._bind_sampler(size)
        if batch.padded:
            self._graph(launches, 1, with_pool=True)()
        else:
            self._first_step(batch, launches)
            launches.sample()
        # The host takes longer to launch a step than the device to run it, so later steps go as
        # graphs whether padded or not. Powers of two keep their number small.
        left = steps - 1
        while left:
            run = min(1 << left.bit_length() - 1, _MOST_STEPS_A_GRAPH)
            self._graph(launches, run)()
            left -= run
        self._span = steps, size
        return self.read_span(self.output.host, self.output.host_address, self.stream)

    def read_span(self, host: Ints, address: int, stream: int) -> Ints:
        """The last span's tokens [steps, rows], by way of the pinned words `host` at `address`."""
        steps, size = self._span
        self.gpu.copy(address, self.output.device.address, 4 * steps * size, stream)
        self.gpu.synchronize(stream)
        # The last step's tokens are still in the first line.
        return np.concatenate((host[size : steps * size], host[:size])).reshape(steps, size)

    def forward(self, batch: Batch) -> Any:
        self._device_pool.flush()
        self._first_step(batch, self._upload(batch))
        logits = self._part_of_logits(0, (len(batch.rows), self._shape.vocab))
        if self.gpu.name != "cupy" or self.gpu.simulated:
            return self.gpu.download(logits, self.stream)
        import cupy

        self.gpu.synchronize(self.stream)
        return cupy.asarray(logits)

    def embedding(self, row: int) -> Floats:
        part = self._part_of_logits(row, (min(EMBEDDING_SIZE, self._shape.vocab),))
        return self.gpu.download(part, self.stream)

    def first_wrong(self, slots: list[int], tokens: list[Ints]) -> tuple[int, int] | None:
        self._device_pool.flush()
        count = len(slots)
        offset = 4 * count
        host = self._room(offset + sum(map(len, tokens)))
        for i, (slot, known) in enumerate(zip(slots, tokens, strict=True)):
            host[4 * i : 4 * i + 3] = slot, offset, len(known)
            host[offset : offset + len(known)] = known
            offset += len(known)
        threads = 32 if offset <= 128 * count else self.gpu.max_block
        address = self.input.host_address  # read once, so in place
        self._kernel("first_wrong", count, threads, self._cache(), address, address)()
        self.gpu.synchronize(self.stream)
        for slot, _, length, first in host[: 4 * count].reshape(count, 4).tolist():
            if first < length:
                return slot, first
        return None

    def copy_blocks(self, sources: Ints, targets: Ints, origin: GpuModel) -> None:
        host, size = self._room(2 * len(sources)), self._pool.block_size
        host[: 2 * len(sources) : 2], host[1 : 2 * len(sources) : 2] = sources, targets
        if origin is not self:
            self.gpu.order_after(self.stream, origin.stream)
        arguments = origin.kv.address, self.kv.address, size, self.input.host_address
        threads = 32 if size <= 64 else min(256, self.gpu.max_block)
        self._kernel("copy_blocks", len(sources), threads, *arguments)()
        self.gpu.synchronize(self.stream)  # the origin may now reuse its blocks

    def lane(self, host: Lane, on_device: Callable[[], bool]) -> Lane:
        return GpuLane(self, host, on_device)

    @staticmethod
    def _first_step(batch: Batch, launches: _Launches) -> None:
        if len(batch.chunks):
            launches.prefill()
        launches.decode()
        launches.fill_logits()

    def _upload(self, batch: Batch) -> _Launches:
        size = len(batch.rows)
        start = size * _ROW_WORDS
        words = start + len(batch.chunks)
        host = self._room(words)
        host[:start] = batch.rows.view(np.int32)
        host[start:words] = batch.chunks
        self.gpu.copy(self.input.device.address, self.input.host_address, 4 * words, self.stream)
        if size > self._logits.shape[0]:
            rows = 1 << (size - 1).bit_length()
            self._logits = self.gpu.empty((rows, self._shape.vocab), np.float32)
            self._launches.clear()
        tables = self._device_pool.generation, len(self._pool.tables)
        if tables != self._bound_tables:
            self._bound_tables = tables
            self._launches.clear()
        if size not in self._launches:
            self._launches[size] = self._bind(size)
        return self._launches[size]

    def _room(self, words: int) -> Ints:
        if words > len(self.input.host):
            self.input = _Staging(self.gpu, 2 * words)
            self._launches.clear()
        return self.input.host

    def _bind(self, size: int) -> _Launches:
        cache, rows, shape = self._cache(), self.input.device.address, self._shape
        most = min(256, self.gpu.max_block)
        filling = min(most, -(-shape.vocab // 32) * 32)
        decoding = min(most, -(-size // 32) * 32)
        parts = -(-shape.vocab // (filling * _LOGITS_A_THREAD))
        chunks, sampled = rows + size * ROW.itemsize, self.output.device.address
        fill = rows, tuple(shape), parts, self._logits.address
        return _Launches(
            self._kernel("prefill", size, min(512, self.gpu.max_block), cache, rows, chunks),
            self._kernel("decode", 1, decoding, cache, rows, size, sampled, overlap=True),
            self._kernel("fill_logits", size * parts, filling, *fill, overlap=True),
        )

    def _bind_sampler(self, size: int) -> Launch:
        rows = self.input.device.address
        return self._sampler.bind(
            self._logits.address,
            size,
            self._shape.vocab,
            self.output.device.address,
            self.stream,
            **{name: (rows + offset, ROW.itemsize) for name, offset in _PARAMETERS.items()},
        )

    def _graph(self, launches: _Launches, steps: int, with_pool: bool = False) -> Launch:
        def enqueue() -> None:
            assert launches.sample
            if with_pool:
                self._device_pool.launch()
            for _ in range(steps):
                launches.decode()
                launches.fill_logits()
                launches.sample()

        if (steps, with_pool) not in launches.graphs:
            launches.graphs[steps, with_pool] = self.gpu.capture(self.stream, enqueue)
        return launches.graphs[steps, with_pool]

    def _kernel(self, name: str, grid: int, block: int, *arguments: Any, **options: Any) -> Launch:
        kernel = self.gpu.kernel("model", name)
        return kernel.bind(grid, block, *arguments, stream=self.stream, **options)

    def _cache(self) -> tuple[int, ...]:
        device, pool = self._device_pool, self._pool
        tables = device.tables_address, device.starts_address
        # The device's arena has two halves, to repack from one into the other.
        return self.kv.address, *tables, pool.block_size, 2 * len(pool.tables), self.kv.shape[0] - 1

    def _part_of_logits(self, row: int, shape: tuple[int, ...]) -> DeviceArray:
        address = self._logits.address + 4 * row * self._shape.vocab
        return DeviceArray(address, shape, self._logits.dtype, self._logits)

    @property
    def span_words(self) -> int:
        return self._span[0] * self._span[1]


class GpuLane:
    """A dispatch worker's own stream and pinned buffer. Workers share neither."""

    def __init__(self, model: GpuModel, host: Lane, on_device: Callable[[], bool]) -> None:
        self._model, self._host, self._on_device = model, host, on_device
        self.stream = model.gpu.new_stream()
        self._pinned = model.gpu.pinned(1024, np.int32)
        self._close = weakref.finalize(self, model.gpu.close_stream, self.stream)
        self._close.atexit = False

    def read(self, column: int) -> Ints:
        model, tokens = self._model, self._host.read(column)
        if not self._on_device() or tokens[0] == NO_TOKEN:
            return tokens
        if model.span_words > len(self._pinned):
            self._pinned = model.gpu.pinned(2 * model.span_words, np.int32)
        model.gpu.order_after(self.stream, model.stream)
        return model.read_span(self._pinned, self._pinned.ctypes.data, self.stream)[:, column]

    def close(self) -> None:
        self._close()
