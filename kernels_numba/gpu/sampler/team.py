"""The blocks that share a row. A pass goes: reclaim, write, publish, read the others', release."""

from kernels_numba.gpu.primitives import (
    cluster_arrive,
    cluster_id,
    cluster_place,
    cluster_size,
    cluster_wait,
)
from kernels_numba.gpu.runtime import cuda, device, i64, u32
from kernels_numba.gpu.sampler.variant import RESIDENT

MAX_TEAM = 16


@device
def team_size() -> int:
    """Where blocks share a multiprocessor there are rows enough, and no teams."""
    return cluster_size() if RESIDENT == 1 else i64(1)


@device
def team_line() -> int:
    return cluster_id()


@device
def team_place() -> int:
    return cluster_place() if RESIDENT == 1 else i64(0)


@device
def team_share(n: int) -> int:
    """A block's share of n things. The last blocks may have fewer, or none."""
    return i64(u32(u32(n + team_size() - 1) // u32(team_size())))


@device
def team_publish() -> None:
    cuda.syncthreads()
    if team_size() > 1:
        cluster_arrive(True)
        cluster_wait()


@device
def team_release() -> None:
    """A barrier must stand between the reads and this."""
    if team_size() > 1:
        cluster_arrive(False)


@device
def team_reclaim() -> None:
    """Wait until nobody reads this block's memory. It must also come before the block exits."""
    if team_size() > 1:
        cluster_wait()
