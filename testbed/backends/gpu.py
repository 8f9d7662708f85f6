"""What a launcher needs of a GPU, whichever library compiles its kernels.

Every kernel argument is a signed 64-bit integer (an address or a number) or a flat tuple of them,
which is a struct in C++ and a NamedTuple in Numba. So one launcher serves both GPU back ends, and
no array is wrapped or inspected at a launch. A stream is its CUDA handle; 0 is the default stream.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

Argument = int | tuple[int, ...]
Launch = Callable[[], None]


@dataclass(frozen=True, slots=True)
class DeviceArray:
    """A C-contiguous array in device memory, which lives as long as `owner`."""

    address: int
    shape: tuple[int, ...]
    dtype: np.dtype
    owner: object

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        data = (self.address, False)
        return {"version": 3, "data": data, "shape": self.shape, "typestr": self.dtype.str}


class Kernel(ABC):
    """A compiled kernel, launched on a one-dimensional grid."""

    @abstractmethod
    def bind(self, grid: int, block: int, *arguments: Argument, **options: Any) -> Launch:
        """A launch with everything fixed, cheap to repeat.

        The options are `stream`, `shared` (bytes of dynamic shared memory), `cluster` (blocks a
        cluster) and `overlap`. With that, the kernel may start before the one ahead of it ends, so
        it must call `wait_for_previous_kernel` before it touches global memory.
        """

    def __call__(self, grid: int, block: int, *arguments: Argument, **options: Any) -> None:
        self.bind(grid, block, *arguments, **options)()

    @abstractmethod
    def clusters_at_once(self, cluster: int, block: int, shared: int) -> int:
        """How many clusters of this size the device holds at a time."""

    def bind_rest(
        self, leading: int, grid: int, block: int, *rest: Argument, **options: Any
    ) -> Callable[..., None]:
        """Like `bind`, but each launch is given its stream and its `leading` first words."""
        return lambda stream, *words: self(grid, block, words, *rest, stream=stream, **options)


def flatten(arguments: tuple[Argument, ...]) -> list[int]:
    words: list[int] = []
    for argument in arguments:
        if isinstance(argument, tuple):
            words += argument
        else:
            words.append(argument)
    return words


class Gpu(ABC):
    """Memory, streams and kernels of one device."""

    name: str
    device: int = 0
    simulated: bool
    multiprocessors: int
    max_block: int  # threads; always a multiple of 32, and small where the device is simulated
    max_cluster: int  # blocks; 1 before Hopper
    max_shared: int  # bytes a block

    def __init__(self) -> None:
        self._kernels: dict[tuple[Any, ...], Kernel] = {}

    def kernel(self, module: str, name: str, **constants: int) -> Kernel:
        """`name` from kernels_cupy/MODULE.cu or kernels_numba/gpu/MODULE.py, compiled once.

        `constants` become macros in C++. In Numba, MODULE must then lie in a package that reads
        them from `runtime.target`.
        """
        key = (module, name, *constants.items())
        if key not in self._kernels:
            self._kernels[key] = self._compile(module, name, constants)
        return self._kernels[key]

    def empty(self, shape: int | tuple[int, ...], dtype: DTypeLike) -> DeviceArray:
        """New device memory. This is slow and waits for the device, so keep and reuse it."""
        shape = (int(shape),) if isinstance(shape, int | np.integer) else tuple(map(int, shape))
        dtype = np.dtype(dtype)
        address, owner = self._allocate(max(1, math.prod(shape) * dtype.itemsize))
        return DeviceArray(address, shape, dtype, owner)

    def zeros(self, shape: int | tuple[int, ...], dtype: DTypeLike, stream: int = 0) -> DeviceArray:
        array = self.empty(shape, dtype)
        self.fill(array.address, 0, array.nbytes, stream)
        return array

    def upload(self, host: np.ndarray, stream: int = 0) -> DeviceArray:
        array = self.empty(host.shape, host.dtype)
        host = np.ascontiguousarray(host)
        self.copy(array.address, host.ctypes.data, host.nbytes, stream)
        self.synchronize(stream)
        return array

    def download(self, array: DeviceArray, stream: int = 0) -> np.ndarray:
        host = np.empty(array.shape, array.dtype)
        self.copy(host.ctypes.data, array.address, host.nbytes, stream)
        self.synchronize(stream)
        return host

    @abstractmethod
    def pinned(self, count: int, dtype: DTypeLike) -> np.ndarray:
        """Page-locked host memory. Kernels can address it too, at `.ctypes.data`."""

    @abstractmethod
    def copy(self, target: int, source: int, nbytes: int, stream: int = 0) -> None:
        """Enqueue a copy between host or device addresses.

        Pinned memory is read or written when the stream gets there; other host memory at once.
        """

    @abstractmethod
    def fill(self, address: int, byte: int, nbytes: int, stream: int = 0) -> None: ...

    @abstractmethod
    def new_stream(self) -> int:
        """A stream that is not ordered with the default one. End it with `close_stream`."""

    @abstractmethod
    def close_stream(self, stream: int) -> None: ...

    @abstractmethod
    def synchronize(self, stream: int = 0) -> None: ...

    @abstractmethod
    def order_after(self, stream: int, producer: int) -> None:
        """Make later work on `stream` wait for all that `producer` holds now."""

    @abstractmethod
    def capture(self, stream: int, enqueue: Callable[[], None]) -> Callable[[], None]:
        """Record what `enqueue` puts on `stream` (not 0) as a graph; the result replays it."""

    @abstractmethod
    def is_capturing(self, stream: int) -> bool: ...

    @abstractmethod
    def elapsed_us(self, stream: int, enqueue: Callable[[], None]) -> float:
        """The device time of what `enqueue` puts on `stream`. It must not wait for the device."""

    @abstractmethod
    def _allocate(self, nbytes: int) -> tuple[int, object]: ...

    @abstractmethod
    def _compile(self, module: str, name: str, constants: dict[str, int]) -> Kernel: ...
