"""The blocks that share a row. A pass goes: reclaim, write, publish, read the others', release."""

from kernels_numba.gpu.primitives import (
    cluster_arrive,
    cluster_id,
    cluster_place,
    cluster_size,
    cluster_wait,
)
from kernels_numba.gpu.runtime import cuda, device, i64, u32

team_line, team_place = cluster_id, cluster_place


@device
def team_share(n: int) -> int:
    """A block's share of n things. The last blocks may have fewer, or none."""
    return i64(u32(u32(n + cluster_size() - 1) // u32(cluster_size())))


@device
def team_publish() -> None:
    cuda.syncthreads()
    if cluster_size() > 1:
        cluster_arrive(True)
        cluster_wait()


@device
def team_release() -> None:
    """A barrier must stand between the reads and this."""
    if cluster_size() > 1:
        cluster_arrive(False)


@device
def team_reclaim() -> None:
    """Wait until nobody reads this block's memory. It must also come before the block exits."""
    if cluster_size() > 1:
        cluster_wait()
