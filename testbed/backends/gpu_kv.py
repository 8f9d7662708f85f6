"""The synthetic model's KV on a GPU: copying blocks, and finding out what they hold."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from testbed.backends import get_gpu
from testbed.backends.cpu_model import CpuKv
from testbed.backends.gpu import Gpu, Launch
from testbed.core.plan import Ints
from testbed.core.step import KVGroup


class Staging:
    """Pinned words and as many on the device. Use the pinned ones only while the stream is idle."""

    def __init__(self, gpu: Gpu, words: int) -> None:
        self.host = gpu.pinned(words, np.int32)
        self.device = gpu.empty(words, np.int32)
        self.host_address = self.host.ctypes.data


class GpuKv:
    """All work goes to one stream, and every method leaves it idle."""

    def __init__(
        self, groups: Sequence[KVGroup], num_blocks: int, block_size: int, backend: str
    ) -> None:
        self.gpu = gpu = get_gpu(backend)
        self.stream = gpu.new_stream()
        self._stream_owner = _StreamOwner(gpu, self.stream)
        self.host = CpuKv(groups, num_blocks, block_size)  # its KV is filled only for a check
        self.kv = gpu.zeros(len(self.host.kv), np.uint32, self.stream)
        self.groups = gpu.upload(self.host.groups, self.stream)
        self._pinned = gpu.pinned(1024, np.int32)

    def copy_blocks(self, pairs: Ints) -> None:
        self._room(len(pairs))
        self._copy(self.kv.address, self.kv.address, pairs[:, 0], pairs[:, 1])

    def read_blocks(self, blocks: Ints) -> NDArray[np.uint32]:
        kv = self._room(len(blocks))
        self._copy(self.kv.address, kv.ctypes.data, blocks, np.arange(len(blocks)))
        return kv.copy()

    def write_blocks(self, blocks: Ints, kv: NDArray[np.uint32]) -> None:
        pinned = self._room(len(blocks))
        pinned[:] = kv
        self._copy(pinned.ctypes.data, self.kv.address, np.arange(len(blocks)), blocks)

    def _room(self, blocks: int) -> NDArray[np.uint32]:
        """Pinned memory for the KV of so many blocks, after that for their pairs."""
        words = blocks * (2 + self.host.block_size)
        if words > len(self._pinned):
            self._pinned = self.gpu.pinned(2 * words, np.int32)
        return (
            self._pinned[2 * blocks : words].view(np.uint32).reshape(blocks, self.host.block_size)
        )

    def _copy(self, origin: int, target: int, sources: Any, targets: Any) -> None:
        size, count = self.host.block_size, len(sources)
        self._pinned[: 2 * count : 2], self._pinned[1 : 2 * count : 2] = sources, targets
        threads = 32 if size <= 64 else min(256, self.gpu.max_block)
        self.kernel("copy_blocks", count, threads, origin, target, size, self._pinned.ctypes.data)()
        self.gpu.synchronize(self.stream)

    def kernel(self, name: str, grid: int, block: int, *arguments: Any, **options: Any) -> Launch:
        kernel = self.gpu.kernel("model", name)
        return kernel.bind(grid, block, *arguments, stream=self.stream, **options)


class _StreamOwner:
    """Ends a stream when its last user goes."""

    def __init__(self, gpu: Gpu, stream: int) -> None:
        weakref.finalize(self, gpu.close_stream, stream).atexit = False
