"""The CUDA driver API through ctypes.

Both GPU back ends launch through it: neither CuPy nor Numba can choose a cluster size at launch,
and a packed launch costs a fraction of their argument handling.
"""

import ctypes
from typing import Any

from testbed.core.errors import BackendError

_OUT_OF_MEMORY = 2


class Driver:
    """Calls in one device's primary context, which torch and CuPy use too."""

    def __init__(self, device: int, backend: str) -> None:
        self._context = 0
        try:
            self._library = ctypes.CDLL("libcuda.so.1")
            self._get_current = self._library.cuCtxGetCurrent
            self.check("cuInit", self._library.cuInit(0))
            self.device = self.create("cuDeviceGet", device)
            self._context = self.create("cuDevicePrimaryCtxRetain", self.device)
        except (OSError, BackendError) as error:
            raise BackendError(
                f"the {backend} back end needs an NVIDIA GPU and its driver ({error}); "
                "install them, or use the cpu back end"
            ) from None

    def function(self, name: str) -> Any:
        """The bare entry point, whose arguments are all handles, addresses or integers."""
        function = getattr(self._library, name)
        if function.argtypes is None:
            function.argtypes = [ctypes.c_void_p] * _ARITY[name]
        return function

    def enter(self) -> bool:
        """Make our context current. True if it took another's place, so that `leave` must follow.

        A launch on stream 0, or a module's load, would succeed on whichever GPU is current.
        """
        current = ctypes.c_void_p()
        self._get_current(ctypes.byref(current))
        if current.value == self._context:
            return False
        if current.value:
            self._library.cuCtxPushCurrent_v2(ctypes.c_void_p(self._context))
        else:  # a new thread keeps it, as under the CUDA runtime
            self._library.cuCtxSetCurrent(ctypes.c_void_p(self._context))
        return bool(current.value)

    def leave(self) -> None:
        self._library.cuCtxPopCurrent_v2(ctypes.byref(ctypes.c_void_p()))

    def status_of(self, function: Any, *arguments: Any) -> int:
        entered = self._context and self.enter()
        status = function(*arguments)
        if entered:
            self.leave()
        return status

    def call(self, name: str, *arguments: Any) -> None:
        self.check(name, self.status_of(self.function(name), *arguments))

    def create(self, name: str, *arguments: Any) -> int:
        """A call whose first argument receives its result."""
        result = ctypes.c_uint64()
        self.call(name, ctypes.byref(result), *arguments)
        return result.value

    def release(self, name: str, handle: int) -> None:
        """Give a resource back from a finalizer, where an error has nobody to go to."""
        self.status_of(self.function(name), handle)

    def check(self, name: str, status: int) -> None:
        if status == _OUT_OF_MEMORY:
            raise BackendError("the GPU is out of memory: use a smaller pool, batch or vocabulary")
        if status:
            text = ctypes.c_char_p()
            self._library.cuGetErrorString(status, ctypes.byref(text))
            raise BackendError(f"{name} failed: {(text.value or b'').decode()} ({status})")


_ARITY = {
    "cuDeviceGet": 2,
    "cuDeviceGetAttribute": 3,
    "cuDevicePrimaryCtxRetain": 2,
    "cuEventCreate": 2,
    "cuEventDestroy_v2": 1,
    "cuEventElapsedTime": 3,
    "cuEventRecord": 2,
    "cuEventSynchronize": 1,
    "cuFuncGetAttribute": 3,
    "cuFuncSetAttribute": 3,
    "cuGraphDestroy": 1,
    "cuGraphExecDestroy": 1,
    "cuGraphInstantiateWithFlags": 3,
    "cuGraphLaunch": 2,
    "cuLaunchKernelEx": 4,
    "cuMemAlloc_v2": 2,
    "cuMemFree_v2": 1,
    "cuMemFreeHost": 1,
    "cuMemHostAlloc": 3,
    "cuMemcpyAsync": 4,
    "cuMemsetD8Async": 4,
    "cuModuleGetFunction": 3,
    "cuModuleLoadData": 2,
    "cuOccupancyMaxActiveClusters": 3,
    "cuStreamBeginCapture_v2": 2,
    "cuStreamCreate": 2,
    "cuStreamDestroy_v2": 1,
    "cuStreamEndCapture": 2,
    "cuStreamIsCapturing": 2,
    "cuStreamSynchronize": 1,
    "cuStreamWaitEvent": 3,
    "cuStreamWaitValue32_v2": 4,
}
