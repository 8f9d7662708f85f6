"""A real NVIDIA GPU, running kernels that CuPy or Numba-CUDA compiled."""

import ctypes
import functools
import struct
import threading
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from testbed.backends.driver import Driver
from testbed.backends.gpu import Argument, Gpu, Kernel, Launch, flatten
from testbed.core.errors import missing_extra

# Enumerators of cuda.h.
_MULTIPROCESSORS, _MAJOR, _MINOR, _SHARED_OPT_IN = 16, 75, 76, 97
_STATIC_SHARED, _MAX_DYNAMIC_SHARED, _LARGE_CLUSTERS = 1, 8, 14
_IGNORED, _CLUSTER_SHAPE, _OVERLAP = 0, 4, 6
_BUFFER_POINTER, _BUFFER_SIZE, _AT_LEAST = 1, 2, 0
_NON_BLOCKING, _NO_TIMING, _RELAXED_CAPTURE, _PORTABLE_AND_MAPPED = 1, 2, 2, 3

# One buffer holds a launch: CUlaunchConfig, two attributes, the `extra` list, a size, arguments.
_STREAM_AT, _ATTRIBUTES_AT, _EXTRA_AT, _SIZE_AT, _ARGUMENTS_AT = 32, 56, 200, 240, 248
_STREAM = struct.Struct("Q")


@functools.cache
def _layout(words: int) -> struct.Struct:
    return struct.Struct(f"<7I4xQQI4x I4x3I52x I4xI60x 5Q Q {words}q")


class CudaKernel(Kernel):
    def __init__(self, driver: Driver, handle: int, owner: object, hopper: bool) -> None:
        self._driver, self._handle, self._owner, self._hopper = driver, handle, owner, hopper
        self._launch = driver.function("cuLaunchKernelEx")

    def bind(self, grid: int, block: int, *arguments: Argument, **options: Any) -> Launch:
        return self._pack(grid, block, flatten(arguments), **options)[1]

    def bind_rest(
        self, leading: int, grid: int, block: int, *rest: Argument, **options: Any
    ) -> Callable[..., None]:
        buffer, launch = self._pack(grid, block, [0] * leading + flatten(rest), **options)
        patch, lock = struct.Struct(f"{leading}q").pack_into, threading.Lock()

        def launch_with(stream: int, *words: int) -> None:
            with lock:
                _STREAM.pack_into(buffer, _STREAM_AT, stream)
                patch(buffer, _ARGUMENTS_AT, *words)
                launch()

        return launch_with

    def clusters_at_once(self, cluster: int, block: int, shared: int) -> int:
        config, _ = self._pack(cluster, block, [], shared, cluster=cluster)
        return self._driver.create("cuOccupancyMaxActiveClusters", self._handle, config)

    def _pack(
        self,
        grid: int,
        block: int,
        words: list[int],
        shared: int = 0,
        stream: int = 0,
        cluster: int = 1,
        overlap: bool = False,
    ) -> tuple[Any, Launch]:
        layout = _layout(len(words))
        buffer = (ctypes.c_char * layout.size)()
        at, status_of = ctypes.addressof(buffer), self._driver.status_of
        layout.pack_into(
            buffer, 0, grid, 1, 1, block, 1, 1, shared, stream, at + _ATTRIBUTES_AT, 2,
            _CLUSTER_SHAPE if cluster > 1 else _IGNORED, cluster, 1, 1,
            _OVERLAP if overlap and self._hopper else _IGNORED, 1,
            _BUFFER_POINTER, at + _ARGUMENTS_AT, _BUFFER_SIZE, at + _SIZE_AT, 0,
            8 * len(words), *words,
        )  # fmt: skip

        def launch() -> None:
            if grid:
                config = ctypes.addressof(buffer)  # which also keeps the buffer alive
                status = status_of(self._launch, config, self._handle, None, at + _EXTRA_AT)
                if status:
                    self._driver.check("cuLaunchKernelEx", status)

        return buffer, launch


class _Resource:
    """Releases a driver handle when the last reference to it goes."""

    def __init__(self, driver: Driver, release: str, handle: int) -> None:
        self.handle = handle
        weakref.finalize(self, driver.release, release, handle).atexit = False


class CudaGpu(Gpu):
    simulated = False
    max_block = 1024

    def __init__(self, name: str, device: int) -> None:
        super().__init__()
        self.name, self.device = name, device
        self._driver = Driver(device, name)
        self._capability = (self._attribute(_MAJOR), self._attribute(_MINOR))
        self.multiprocessors = self._attribute(_MULTIPROCESSORS)
        self.max_shared = self._attribute(_SHARED_OPT_IN)
        self.max_cluster = {9: 16, 10: 16, 12: 8}.get(self._capability[0], 1)

    def pinned(self, count: int, dtype: DTypeLike) -> np.ndarray:
        nbytes = max(1, int(count) * np.dtype(dtype).itemsize)
        address = self._driver.create("cuMemHostAlloc", nbytes, _PORTABLE_AND_MAPPED)
        memory: Any = (ctypes.c_char * nbytes).from_address(address)
        memory.owner = _Resource(self._driver, "cuMemFreeHost", address)
        return np.frombuffer(memory, dtype, count)

    def copy(self, target: int, source: int, nbytes: int, stream: int = 0) -> None:
        if nbytes:
            self._driver.call("cuMemcpyAsync", int(target), int(source), int(nbytes), stream)

    def fill(self, address: int, byte: int, nbytes: int, stream: int = 0) -> None:
        if nbytes:
            self._driver.call("cuMemsetD8Async", int(address), byte, int(nbytes), stream)

    def new_stream(self) -> int:
        return self._driver.create("cuStreamCreate", _NON_BLOCKING)

    def close_stream(self, stream: int) -> None:
        self._driver.release("cuStreamDestroy_v2", stream)

    def synchronize(self, stream: int = 0) -> None:
        self._driver.call("cuStreamSynchronize", stream)

    def order_after(self, stream: int, producer: int) -> None:
        event = self._record(producer, _NO_TIMING)
        self._driver.call("cuStreamWaitEvent", stream, event.handle, 0)

    def capture(self, stream: int, enqueue: Callable[[], None]) -> Callable[[], None]:
        graph = ctypes.c_void_p()
        self._driver.call("cuStreamBeginCapture_v2", stream, _RELAXED_CAPTURE)
        try:
            enqueue()
        finally:
            self._driver.call("cuStreamEndCapture", stream, ctypes.byref(graph))
        handle = self._driver.create("cuGraphInstantiateWithFlags", graph, 0)
        self._driver.call("cuGraphDestroy", graph)
        executable = _Resource(self._driver, "cuGraphExecDestroy", handle)
        return lambda: self._driver.call("cuGraphLaunch", executable.handle, stream)

    def is_capturing(self, stream: int) -> bool:
        status = ctypes.c_int()
        self._driver.call("cuStreamIsCapturing", stream, ctypes.byref(status))
        return status.value != 0

    def elapsed_us(self, stream: int, enqueue: Callable[[], None]) -> float:
        # The stream waits at a gate until all is enqueued, so that no host time is counted.
        gate = self.pinned(1, np.int32)
        gate[0] = 0
        self._driver.call("cuStreamWaitValue32_v2", stream, gate.ctypes.data, 1, _AT_LEAST)
        try:
            start = self._record(stream, 0)
            enqueue()
            end = self._record(stream, 0)
        finally:
            gate[0] = 1
        self._driver.call("cuEventSynchronize", end.handle)
        elapsed_ms = ctypes.c_float()
        self._driver.call("cuEventElapsedTime", ctypes.byref(elapsed_ms), start.handle, end.handle)
        return elapsed_ms.value * 1e3

    def _record(self, stream: int, flags: int) -> _Resource:
        handle = self._driver.create("cuEventCreate", flags)
        self._driver.call("cuEventRecord", handle, stream)
        return _Resource(self._driver, "cuEventDestroy_v2", handle)

    def _attribute(self, which: int) -> int:
        return self._driver.create("cuDeviceGetAttribute", which, self._driver.device)

    def _allocate(self, nbytes: int) -> tuple[int, object]:
        address = self._driver.create("cuMemAlloc_v2", nbytes)
        return address, _Resource(self._driver, "cuMemFree_v2", address)

    def _compile(self, module: str, name: str, constants: dict[str, int]) -> Kernel:
        try:
            handle, owner = self._load(module, name, constants)
        except ImportError as error:
            raise missing_extra(self.name, f"the {self.name} back end", error) from error
        static = self._driver.create("cuFuncGetAttribute", _STATIC_SHARED, handle)
        dynamic = self.max_shared - static
        self._driver.call("cuFuncSetAttribute", handle, _MAX_DYNAMIC_SHARED, dynamic)
        if self.max_cluster > 8:
            self._driver.call("cuFuncSetAttribute", handle, _LARGE_CLUSTERS, 1)
        return CudaKernel(self._driver, handle, owner, self._capability >= (9, 0))

    def _load(self, module: str, name: str, constants: dict[str, int]) -> tuple[int, object]:
        if self.name == "cupy":
            from kernels_cupy import raw_kernel

            function = raw_kernel(module, name, constants, self.device)
            return function.ptr, function
        from kernels_numba.gpu.compiler import cached_cubin

        entry, cubin = cached_cubin(module, name, constants, self._capability)
        loaded = self._driver.create("cuModuleLoadData", cubin)
        return self._driver.create("cuModuleGetFunction", loaded, entry.encode()), None
