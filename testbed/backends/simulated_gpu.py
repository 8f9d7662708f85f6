"""A GPU made of host memory, on which Numba's simulator runs the Numba-CUDA kernels."""

import ctypes
import itertools
import time
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from testbed.backends.gpu import Argument, Gpu, Kernel, Launch, flatten

# Called with the grid, the block, bytes of shared memory, the cluster size and the arguments.
HostLaunch = Callable[[int, int, int, int, list[int]], None]


class HostGpu(Gpu):
    """Work is done at once, so streams order nothing and a graph is the work itself."""

    simulated = True
    multiprocessors = 2
    max_cluster = 1
    max_shared = 227 * 1024

    def __init__(self) -> None:
        super().__init__()
        self._streams = itertools.count(1)
        self._recording: list[Callable[[], object]] | None = None

    def submit(self, work: Callable[[], object]) -> None:
        if self._recording is None:
            work()
        else:
            self._recording.append(work)

    def pinned(self, count: int, dtype: DTypeLike) -> np.ndarray:
        return np.zeros(count, dtype)

    def copy(self, target: int, source: int, nbytes: int, stream: int = 0) -> None:
        self.submit(lambda: ctypes.memmove(int(target), int(source), int(nbytes)))

    def fill(self, address: int, byte: int, nbytes: int, stream: int = 0) -> None:
        self.submit(lambda: ctypes.memset(int(address), byte, int(nbytes)))

    def new_stream(self) -> int:
        return next(self._streams)

    def close_stream(self, stream: int) -> None:
        pass

    def synchronize(self, stream: int = 0) -> None:
        pass

    def order_after(self, stream: int, producer: int) -> None:
        pass

    def capture(self, stream: int, enqueue: Callable[[], None]) -> Callable[[], None]:
        recorded: list[Callable[[], object]] = []
        self._recording = recorded
        try:
            enqueue()
        finally:
            self._recording = None

        def replay() -> None:
            for work in recorded:
                work()

        return replay

    def is_capturing(self, stream: int) -> bool:
        return self._recording is not None

    def elapsed_us(self, stream: int, enqueue: Callable[[], None]) -> float:
        start = time.perf_counter()
        enqueue()
        return (time.perf_counter() - start) * 1e6

    def _allocate(self, nbytes: int) -> tuple[int, object]:
        memory = np.full(nbytes, 0xCD, np.uint8)  # not zero, so that unwritten memory shows
        return memory.ctypes.data, memory


class HostKernel(Kernel):
    def __init__(self, gpu: HostGpu, launch: HostLaunch) -> None:
        self._gpu, self._launch = gpu, launch

    def bind(self, grid: int, block: int, *arguments: Argument, **options: Any) -> Launch:
        shared, cluster = options.get("shared", 0), options.get("cluster", 1)
        words = [int(word) for word in flatten(arguments)]

        def run() -> None:
            if grid:
                self._launch(int(grid), int(block), int(shared), cluster, words)

        return lambda: self._gpu.submit(run)

    def clusters_at_once(self, cluster: int, block: int, shared: int) -> int:
        return self._gpu.multiprocessors // cluster


class NumbaSimulator(HostGpu):
    name = "numba-cuda"
    max_block = 64  # each CUDA thread is an OS thread

    def _compile(self, module: str, name: str, constants: dict[str, int]) -> Kernel:
        from kernels_numba.gpu.compiler import find_kernel
        from kernels_numba.gpu.simulator import launcher

        return HostKernel(self, launcher(find_kernel(module, name, constants)))
