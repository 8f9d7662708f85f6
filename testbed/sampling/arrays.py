"""Moving between NumPy, torch and CuPy, without importing a library that the caller has not."""

import functools
import importlib
import sys
from typing import Any

import numpy as np

from testbed.core.sampling import Array

HOST = -1
Layout = tuple[Any, ...]


@functools.cache
def library_of(kind: type) -> str | None:
    """Which library arrays of this class belong to, if any."""
    for library, name in ("numpy", "ndarray"), ("torch", "Tensor"), ("cupy", "ndarray"):
        if library in sys.modules and issubclass(kind, getattr(sys.modules[library], name)):
            return library
    return None


def device_of(value: Any) -> int:
    """The number of the GPU that holds `value`, or HOST."""
    library = library_of(value.__class__)
    if library == "torch":
        return value.get_device() if value.is_cuda else HOST
    return value.device.id if library == "cupy" else HOST


def layout_on_gpu(array: Any) -> Layout | None:
    """All about an array but its address, and that modulo 16; None unless it is on a GPU."""
    library = library_of(array.__class__)
    if library == "torch" and array.is_cuda:
        return array.get_device(), array.dtype, array.shape, array.stride(), array.data_ptr() % 16
    if library == "cupy":
        return array.device.id, array.dtype, array.shape, array.strides, array.data.ptr % 16
    return None


@functools.cache
def dtype_name(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")


def module_of(array: Array) -> Any:
    return sys.modules[str(library_of(array.__class__))]


def cast(array: Array, dtype: Any) -> Array:
    """The array in a type, or in the type of that name. It is not copied if it has that already."""
    if library_of(array.__class__) != "torch":
        return array.astype(dtype, copy=False)
    return array.to(getattr(sys.modules["torch"], dtype) if isinstance(dtype, str) else dtype)


def like(array: Array, values: Any) -> Array:
    """`values` with the library, device and type of `array`."""
    if library_of(array.__class__) == "torch":
        return sys.modules["torch"].as_tensor(values, dtype=array.dtype, device=array.device)
    return module_of(array).asarray(values, array.dtype)


def numbers_like(array: Array) -> Array:
    """The number of each row, where `array` is."""
    place = {"device": array.device} if library_of(array.__class__) == "torch" else {}
    return module_of(array).arange(len(array), **place)


def to_numpy(array: Array) -> np.ndarray:
    """A view if the array is on the host, else a copy. bfloat16 comes as its bits, in uint16."""
    library, is_bfloat16 = library_of(array.__class__), dtype_name(array.dtype) == "bfloat16"
    if library == "torch":
        array = array.detach()
        array = (array.view(sys.modules["torch"].int16) if is_bfloat16 else array).numpy(force=True)
    elif library == "cupy":
        array = array.get()
    return np.asarray(array).view(np.uint16) if is_bfloat16 else np.asarray(array)


def widen(bits: np.ndarray, dtype: str) -> np.ndarray:
    """The numbers that a result of `to_numpy` stands for."""
    return (bits.astype(np.uint32) << 16).view(np.float32) if dtype == "bfloat16" else bits


def to_numbers(array: Array) -> np.ndarray:
    return widen(to_numpy(array), dtype_name(array.dtype))


def narrow(values: np.ndarray, dtype: str) -> np.ndarray:
    """float32 values rounded to `dtype`, in the form that `to_numpy` gives."""
    if dtype != "bfloat16":
        with np.errstate(over="ignore"):
            return values.astype(dtype)
    bits = np.ascontiguousarray(values, np.float32).view(np.uint32)
    nearest = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
    return np.where(np.isnan(values), 0x7FC0, nearest).astype(np.uint16)


def from_numpy(array: np.ndarray, library: str, device: int, dtype: str = "") -> Array:
    """The inverse of `to_numpy`. Name the `dtype` if it is bfloat16."""
    if library == "torch":
        torch = importlib.import_module("torch")
        if not array.flags.writeable or min(array.strides, default=0) < 0:
            array = array.copy()
        if dtype == "bfloat16":
            tensor = torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
        else:
            tensor = torch.from_numpy(array)
        return tensor if device == HOST else tensor.to(f"cuda:{device}")
    if dtype == "bfloat16":
        array = array.view(importlib.import_module("ml_dtypes").bfloat16)
    if library == "cupy":
        cupy = importlib.import_module("cupy")
        with cupy.cuda.Device(device):
            return cupy.asarray(array)
    return array
