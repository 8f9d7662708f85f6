"""A sampler call's parameters as the words that kernels_cupy/sampler/call.cuh describes."""

import struct
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import byte_bounds

from testbed.backends.gpu import Gpu
from testbed.backends.gpu_arrays import Library, layout
from testbed.core.sampling import Array, Edits, PerRow, SampleCall

Words = tuple[int, ...]

ABSENT = (0, 0)
NO_MATRIX = (*ABSENT, 0, 0)
_TOP_K_FIRST, _JOINT, _MIN_P_FIRST = range(3)
_SEED_A_ROW, _SHARED_SEED, _UNIFORMS = range(3)
_VERIFY_ROUND = 0x80000001
_BFLOAT = 16
_FLOAT32, _FLOAT64 = struct.Struct("f"), struct.Struct("d")
EDIT_LISTS = "bias_tokens", "bias_values", "history", "end_tokens", "bad_words"
EDIT_COLUMNS = (
    "history_len",
    "prompt_len",
    "repetition_penalty",
    "presence_penalty",
    "frequency_penalty",
    "no_repeat_ngram_size",
    "min_tokens",
)


class ByAddress(NamedTuple):
    """An array in device memory that no library owns."""

    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    itemsize: int = 4

    @property
    def ndim(self) -> int:
        return len(self.shape)


class Logits(NamedTuple):
    address: int
    row_stride: int
    place_stride: int
    item_stride: int
    rows: int
    places: int
    vocab: int
    indices: int
    indices_format: int
    draft_len: int
    draft_len_format: int


def signed(value: int) -> int:
    return value - (1 << 64) if value >= 1 << 63 else value


def item_format(dtype: str) -> int:
    return {"float32": 4, "float16": 2, "bfloat16": 2 | _BFLOAT}[dtype]


def unfiltered(parameters: Words) -> Words:
    """The same parameters with top-k, top-p and min-p off."""
    return *parameters[:6], *ABSENT, *_scalar(1.0), *ABSENT, *parameters[12:]


def _scalar(value: float) -> Words:
    if isinstance(value, float):
        return int.from_bytes(_FLOAT32.pack(value), "little"), 0
    return signed(value), 0


class Packer:
    """Describes arrays, and uploads those that are on the host. It keeps the uploads alive."""

    def __init__(self, gpu: Gpu, library: Library) -> None:
        self._gpu, self._library = gpu, library
        self.uploads: list[Any] = []

    def locate(self, name: str, array: Array) -> tuple[int, tuple[int, ...]]:
        """An array's device address and its strides in bytes."""
        if isinstance(array, ByAddress):
            return array.address, array.strides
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

    def column(self, name: str, value: PerRow | None) -> Words:
        if value is None:
            return ABSENT
        if isinstance(value, float | int):
            return _scalar(value)
        return self._first_column(value, *self.locate(name, value))

    def matrix(self, name: str, array: Array | None) -> Words:
        if array is None or not array.shape[1]:
            return NO_MATRIX
        address, strides = self.locate(name, array)
        return *self._first_column(array, address, strides), strides[1], array.shape[1]

    def bitmask(self, array: Array | None) -> Words:
        """A matrix, and the stride of its places."""
        if array is None:
            return *NO_MATRIX, 0
        address, strides = self.locate("allowed_bitmask", array)
        first = self._first_column(array, address, strides)
        return *first, strides[-1], array.shape[-1], strides[1] if array.ndim == 3 else 0

    def logits(self, name: str, array: Array, call: SampleCall) -> Logits:
        address, strides = self.locate(name, array)
        place_stride, places = (strides[1], array.shape[1]) if call.drafts else (0, 1)
        return Logits(
            address, strides[0], place_stride, strides[-1], array.shape[0], places, call.vocab,
            *self.column("indices", call.indices),
            *self.column("draft_len", call.drafts.length if call.drafts else None),
        )  # fmt: skip

    @staticmethod
    def _first_column(array: Array, address: int, strides: tuple[int, ...]) -> Words:
        size = array.itemsize
        if size == 2 and "bfloat16" in str(array.dtype):
            size |= _BFLOAT
        return address, size | (strides[0] if strides else 0) << 8

    def parameters(self, call: SampleCall) -> Words:
        """With neither a seed nor uniforms, the first word is left for a fresh seed."""
        if call.uniforms is None:
            random = self.column("seed", call.seed)
            randomness = _SEED_A_ROW if getattr(call.seed, "ndim", 0) else _SHARED_SEED
        elif isinstance(call.uniforms, float):
            bits = int.from_bytes(_FLOAT64.pack(abs(call.uniforms)), "little")
            random, randomness = (bits, 0), _UNIFORMS
        else:
            random, randomness = self.column("uniforms", call.uniforms), _UNIFORMS
        return (
            *random,
            *self.column("position", call.position),
            *self.column("temperature", call.temperature),
            *self.column("top_k", call.top_k),
            *self.column("top_p", call.top_p),
            *self.column("min_p", call.min_p),
            _JOINT if call.joint else _MIN_P_FIRST if call.min_p_first else _TOP_K_FIRST,
            randomness,
            _VERIFY_ROUND if call.drafts and call.drafts.logits is not None else 0,
        )

    def edits(self, edits: Edits, drafts: Words) -> Words:
        return (
            *(word for name in EDIT_LISTS for word in self.matrix(name, getattr(edits, name))),
            *drafts,
            *(word for name in EDIT_COLUMNS for word in self.column(name, getattr(edits, name))),
        )
