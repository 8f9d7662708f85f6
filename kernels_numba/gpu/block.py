"""Sums, scans and maxima of int64 over a block of whole warps. Each call is also a barrier."""

import numpy as np

from kernels_numba.gpu.primitives import warp_broadcast, warp_inclusive_sum, warp_max, warp_slots
from kernels_numba.gpu.runtime import cuda, device

WARP = 32


@device
def lane_id() -> int:
    return cuda.threadIdx.x & (WARP - 1)


@device
def warp_id() -> int:
    return cuda.threadIdx.x >> 5


@device
def warp_count() -> int:
    return cuda.blockDim.x >> 5


@device
def _of_each_warp(value: int, absent: int) -> int:
    """Lane w of every warp gets the last lane's `value` of warp w."""
    of_warp = warp_slots()
    if lane_id() == WARP - 1:
        of_warp[warp_id()] = value
    cuda.syncthreads()
    found = of_warp[lane_id()] if lane_id() < warp_count() else absent
    cuda.syncthreads()
    return found


@device
def block_exclusive_sum(value: int) -> tuple[int, int]:
    """The sum over lower threads, and the sum over all."""
    through_me = warp_inclusive_sum(np.int64(value))
    mine = _of_each_warp(through_me, np.int64(0))
    through_warp = warp_inclusive_sum(mine)
    before = warp_broadcast(through_warp - mine, warp_id()) + through_me - np.int64(value)
    return before, warp_broadcast(through_warp, WARP - 1)


@device
def block_sum(value: int) -> int:
    return block_exclusive_sum(value)[1]


@device
def block_max(value: int) -> int:
    most = warp_max(np.int64(value))
    return warp_max(_of_each_warp(most, most))
