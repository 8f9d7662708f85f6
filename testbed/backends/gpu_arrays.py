"""The caller's array library, which owns the memory and the stream of a GPU sampler call.

Its allocator is fast, follows stream order and works under graph capture; ours does none of that.
"""

import functools
import sys
from typing import Any, Protocol

import numpy as np

from testbed.backends.gpu import DeviceArray, Gpu


class Library(Protocol):
    def stream(self) -> int: ...

    def empty(self, shape: int | tuple[int, ...], dtype: str) -> Any: ...

    def empty_like(self, array: Any) -> Any: ...

    def address(self, array: Any) -> int: ...

    def result(self, array: Any) -> Any:
        """An output as the caller gets it."""


def device_number(array: Any) -> int:
    if isinstance(array, np.ndarray):
        return 0
    return array.get_device() if _is_torch(array) else array.device.id


def layout(array: Any) -> tuple[int, tuple[int, ...]]:
    """The address and the strides in bytes of a torch or CuPy array."""
    if _is_torch(array):
        size = array.itemsize
        return array.data_ptr(), tuple([stride * size for stride in array.stride()])
    return array.data.ptr, array.strides


def is_alike(array: Any, model: Any) -> bool:
    """Whether `array` differs from the device array `model` in nothing but address and values."""
    return (
        type(array) is type(model)
        and (array.device, array.dtype, array.shape) == (model.device, model.dtype, model.shape)
        and layout(array)[1] == layout(model)[1]
    )


@functools.cache
def library_for(kind: type, gpu: Gpu) -> Library:
    if issubclass(kind, np.ndarray):
        return _NumPy(gpu)
    return _Torch(gpu.device) if _is_torch(kind) else _CuPy(gpu.device)


def _is_torch(array: Any) -> bool:
    return hasattr(array, "data_ptr")


class _Torch:
    def __init__(self, device: int) -> None:
        torch = sys.modules["torch"]
        self._device = device
        # `torch.cuda.current_stream` builds an object, at ten times the cost.
        self._raw_stream = torch._C._cuda_getCurrentRawStream
        self._empty, self._place = torch.empty, torch.device("cuda", device)
        self._dtypes = {
            name: getattr(torch, name) for name in ("bool", "int32", "float32", "uint8")
        }
        self.address, self.empty_like = torch.Tensor.data_ptr, torch.empty_like

    def stream(self) -> int:
        return self._raw_stream(self._device)

    def empty(self, shape: int | tuple[int, ...], dtype: str) -> Any:
        return self._empty(shape, dtype=self._dtypes[dtype], device=self._place)

    def result(self, array: Any) -> Any:
        return array


class _CuPy:
    def __init__(self, device: int) -> None:
        self._cupy, self._device = sys.modules["cupy"], device

    def stream(self) -> int:
        return self._cupy.cuda.get_current_stream(self._device).ptr

    def empty(self, shape: int | tuple[int, ...], dtype: str) -> Any:
        if self._cupy.cuda.runtime.getDevice() == self._device:
            return self._cupy.ndarray(shape, dtype)
        with self._cupy.cuda.Device(self._device):
            return self._cupy.ndarray(shape, dtype)

    def empty_like(self, array: Any) -> Any:
        return self.empty(array.shape, array.dtype)

    def address(self, array: Any) -> int:
        return array.data.ptr

    def result(self, array: Any) -> Any:
        return array


class _NumPy:
    """Host logits go to the device and the results come back, so such a call does wait."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu

    def stream(self) -> int:
        return 0

    def empty(self, shape: int | tuple[int, ...], dtype: str) -> DeviceArray:
        return self._gpu.empty(shape, dtype)

    def empty_like(self, array: Any) -> DeviceArray:
        return self._gpu.empty(array.shape, array.dtype)

    def address(self, array: DeviceArray) -> int:
        return array.address

    def result(self, array: DeviceArray) -> np.ndarray:
        return self._gpu.download(array)
