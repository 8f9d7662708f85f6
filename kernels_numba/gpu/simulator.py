"""The primitives and the launch under Numba's simulator, where a CUDA thread is an OS thread."""

import ctypes
import ctypes.util
import functools
import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from kernels_numba.gpu.compiler import build_arguments
from kernels_numba.gpu.runtime import cuda

_WARP = 32
_PATIENCE_S = 60  # a lane that never arrives is a bug in the kernel, not a reason to hang
_LIBM = ctypes.CDLL(ctypes.util.find_library("m"))
_FMA = {
    np.float32: ctypes.CFUNCTYPE(*[ctypes.c_float] * 4)(("fmaf", _LIBM)),
    np.float64: ctypes.CFUNCTYPE(*[ctypes.c_double] * 4)(("fma", _LIBM)),
}
_one_launch_at_a_time = threading.Lock()


class _Abandoned(Exception):
    """Another thread of the block has failed."""


class _Meeting:
    """A barrier at which threads also see each other's values, and which a thread may leave."""

    def __init__(self, members: int) -> None:
        self._members = members
        self._offered: list[Any] = [None] * members
        self._seen: tuple[Any, ...] = ()
        self._waiting: list[Any] = []
        self._guard = threading.Lock()

    def meet(self, place: int = 0, value: Any = None) -> tuple[Any, ...]:
        gate = threading.Lock()
        gate.acquire()
        with self._guard:
            self._offered[place] = value
            self._waiting.append(gate)
            self._open_if_complete()
        if not gate.acquire(timeout=_PATIENCE_S):
            raise RuntimeError("a barrier or warp operation was not reached by all of its threads")
        if _failures:
            raise _Abandoned
        return self._seen

    def leave(self) -> None:
        with self._guard:
            self._members -= 1
            self._open_if_complete()

    def _open_if_complete(self) -> None:
        if _failures or len(self._waiting) == self._members:
            self._seen = tuple(self._offered)
            while self._waiting:
                self._waiting.pop().release()


_failures: list[Exception] = []
_shared = np.empty(0, np.uint8)
_warp_slots = np.empty(_WARP, np.int64)


def launcher(kernel: Callable[..., None]) -> Callable[[int, int, int, int, list[int]], None]:
    body = cuda.jit(kernel, device=True)

    @cuda.jit
    def run_thread(arguments: list[Any], blocks: list[list[_Meeting]]) -> None:
        thread: Any = threading.current_thread()
        block, *warps = blocks[thread.blockIdx.x]
        thread.warp = warps[thread.threadIdx.x // _WARP]
        # The simulator's own barrier spins on the GIL, which is ten times as slow as sleeping.
        thread.syncthreads, thread.is_alive = block.meet, thread.join
        try:
            with np.errstate(all="ignore"):  # wrapping and infinities are meant
                body(*arguments)
        except Exception as error:
            _failures.append(error)
        block.leave()
        thread.warp.leave()

    def launch(grid: int, block: int, shared: int, cluster: int, words: list[int]) -> None:
        global _shared
        remaining = iter(words)
        arguments = build_arguments(kernel, remaining)
        if next(remaining, None) is not None:
            raise TypeError(f"{kernel.__name__} was given too many arguments")
        sizes = [block] + [_WARP] * -(-block // _WARP)
        with _one_launch_at_a_time:
            _failures.clear()
            _shared = np.full(shared, 0xCD, np.uint8)
            run_thread[grid, block](arguments, [list(map(_Meeting, sizes)) for _ in range(grid)])
            if _failures:
                raise _failures[0]

    return launch


def _lane() -> int:
    return threading.current_thread().threadIdx.x % _WARP  # type: ignore[attr-defined]


def _exchange(value: Any) -> tuple[Any, ...]:
    return threading.current_thread().warp.meet(_lane(), value)  # type: ignore[attr-defined]


@functools.lru_cache(maxsize=1024)
def view(address: int, dtype: Any) -> np.ndarray:
    memory: Any = (ctypes.c_char * 2**40).from_address(int(address))
    return np.frombuffer(memory, dtype)


def shared_view(offset: int, dtype: Any) -> np.ndarray:
    count = (_shared.size - int(offset)) // np.dtype(dtype).itemsize
    return np.frombuffer(_shared, dtype, count, int(offset))


def shared_address(offset: int) -> Any:
    return np.int64(_shared.ctypes.data + offset)


any_view = view


def warp_slots() -> np.ndarray:
    return _warp_slots


def load_16_bytes(address: int) -> Any:
    return tuple(_aligned_words(address))


stream_16_bytes = load_16_bytes


def store_16_bytes(address: int, words: tuple[np.uint32, ...]) -> None:
    _aligned_words(address)[:] = words


def _aligned_words(address: int) -> np.ndarray:
    if address % 16:
        raise ValueError(f"a 16-byte access at {address:#x} is misaligned")
    return view(address, np.uint32)[:4]


def _float_type(value: Any) -> Any:
    return np.float32 if isinstance(value, np.float32) else np.float64


def float_bits(value: Any) -> Any:
    return value.view(np.uint32) if isinstance(value, np.float32) else np.float64(value).view("u8")


def float32_from_bits(bits: Any) -> Any:
    return np.uint32(int(bits) & 0xFFFFFFFF).view(np.float32)


def float64_from_bits(bits: Any) -> Any:
    return np.uint64(int(bits) % 2**64).view(np.float64)


def float32_from_half_bits(bits: Any) -> np.float32:
    return np.float32(np.uint16(int(bits) & 0xFFFF).view(np.float16))


def fma(a: Any, b: Any, c: Any) -> Any:
    return _float_type(a)(_FMA[_float_type(a)](a, b, c))


def multiply(a: Any, b: Any) -> Any:
    return _float_type(a)(a) * _float_type(a)(b)


def divide(a: Any, b: Any) -> Any:
    return _float_type(a)(a) / _float_type(a)(b)


def max_or_nan(a: np.float32, b: np.float32) -> np.float32:
    return a if a != a or a > b else b


def about_one_over(x: np.float32) -> np.float32:
    return np.float32(1) / x


def multiply_high(a: Any, b: Any) -> np.uint64:
    return np.uint64((int(a) % 2**64) * (int(b) % 2**64) >> 64)


def count_bits(value: Any) -> int:
    return (int(value) & 0xFFFFFFFF).bit_count()


def highest_bit(value: Any) -> int:
    return int(value).bit_length() - 1


def bit_length(value: Any) -> int:
    return (int(value) % 2**64).bit_length()


def shift_in_sign(bits: Any, x: np.float32) -> np.uint32:
    return np.uint32((int(bits) << 1 | int(np.signbit(x))) & 0xFFFFFFFF)


def warp_barrier() -> None:
    _exchange(None)


def warp_broadcast(value: Any, lane: int) -> Any:
    return _exchange(value)[lane]


def warp_ballot(vote: bool) -> np.uint32:
    return np.uint32(sum(1 << lane for lane, yes in enumerate(_exchange(vote)) if yes))


def warp_sum(value: Any) -> Any:
    return sum(_exchange(value))


def warp_max(value: Any) -> Any:
    return max(_exchange(value))


def warp_inclusive_sum(value: Any) -> Any:
    return sum(_exchange(value)[: _lane() + 1])


def wait_for_previous_kernel() -> None:
    pass


wait_and_start_next_kernel = wait_for_previous_kernel


def prefetch(address: int) -> None:
    pass


def stay_a_call() -> None:
    pass


def pause(nanoseconds: int) -> None:
    pass


def open_inbox(offset: int) -> None:
    pass


def cluster_size() -> Any:
    return np.int64(1)


def cluster_block() -> Any:
    return np.int64(0)


def cluster_view(offset: int, dtype: Any, block: int) -> np.ndarray:
    return shared_view(offset, dtype)


def _absent(*arguments: Any) -> Any:
    raise RuntimeError("the simulator has no clusters, and no instructions for pairs of halves")


cluster_arrive = cluster_wait = show_to_copy_engine = _absent
send_to_first_block = expect_bytes = has_received = max_pair = add_pair = _absent
