"""A sampler call's parameters as the words that kernels_cupy/sampler/call.cuh describes."""

import struct
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from testbed.backends.gpu import Gpu
from testbed.backends.gpu_arrays import Library, layout
from testbed.core.sampling import Array, Edits, PerRow, SampleCall

Words = tuple[int, ...]

ABSENT = (0, 0)
NO_MATRIX = (*ABSENT, 0, 0)
SEED_A_LINE, SHARED_SEED, UNIFORMS = range(3)
_BFLOAT = 16
_FLOAT32, _FLOAT64 = struct.Struct("f"), struct.Struct("d")


def strided(address: int, item_size: int, stride: int) -> Words:
    """A column in device memory."""
    return address, item_size | stride << 8


def signed(value: int) -> int:
    return value - (1 << 64) if value >= 1 << 63 else value


class Packer:
    """Describes arrays, and uploads those that are on the host. It keeps the uploads alive."""

    def __init__(self, gpu: Gpu, library: Library) -> None:
        self._gpu, self._library = gpu, library
        self.uploads: list[Any] = []

    def locate(self, name: str, array: Array) -> tuple[int, tuple[int, ...]]:
        """An array's device address and its strides in bytes."""
        if not isinstance(array, np.ndarray):
            return layout(array)
        stream = self._library.stream()
        if self._gpu.is_capturing(stream):
            raise ValueError(f"{name} is on the host, where a CUDA graph cannot follow it")
        low, high = byte_bounds(array)
        if high - low > 4 * array.nbytes or not array.flags.aligned:
            array = array.copy()
            low, high = byte_bounds(array)
        self.uploads.append(self._library.empty(high - low, "uint8"))
        address = self._library.address(self.uploads[-1])
        self._gpu.copy(address, low, high - low, stream)
        return address + array.ctypes.data - low, array.strides

    def column(self, name: str, value: PerRow) -> Words:
        if isinstance(value, float):
            return int.from_bytes(_FLOAT32.pack(value), "little"), 0
        if isinstance(value, int):
            return signed(value), 0
        return self._first_column(value, *self.locate(name, value))

    def matrix(self, name: str, array: Array | None) -> Words:
        if array is None or not array.shape[1]:
            return NO_MATRIX
        address, strides = self.locate(name, array)
        return (*self._first_column(array, address, strides), strides[1], array.shape[1])

    @staticmethod
    def _first_column(array: Array, address: int, strides: tuple[int, ...]) -> Words:
        size = array.itemsize
        if size == 2 and "bfloat16" in str(array.dtype):
            size |= _BFLOAT
        return strided(address, size, strides[0] if strides else 0)

    def parameters(self, call: SampleCall) -> Words:
        """With neither a seed nor uniforms, the first word is left for a fresh seed."""
        if call.uniforms is None:
            random = self.column("seed", 0 if call.seed is None else call.seed)
            randomness = SEED_A_LINE if getattr(call.seed, "ndim", 0) else SHARED_SEED
        elif isinstance(call.uniforms, float):
            bits = int.from_bytes(_FLOAT64.pack(abs(call.uniforms)), "little")
            random, randomness = (bits, 0), UNIFORMS
        else:
            random, randomness = self.column("uniforms", call.uniforms), UNIFORMS
        return (
            *random,
            *self.column("position", call.position),
            *self.column("temperature", call.temperature),
            *self.column("top_k", call.top_k),
            *self.column("top_p", call.top_p),
            *self.column("min_p", call.min_p),
            int(call.joint),
            randomness,
        )

    def edits(self, edits: Edits) -> Words:
        matrices = "bias_tokens", "bias_values", "history", "end_tokens"
        columns = (
            "history_len",
            "prompt_len",
            "repetition_penalty",
            "presence_penalty",
            "frequency_penalty",
            "no_repeat_ngram_size",
            "min_tokens",
        )
        return (
            *(word for name in matrices for word in self.matrix(name, getattr(edits, name))),
            *(word for name in columns for word in self.column(name, getattr(edits, name))),
        )
