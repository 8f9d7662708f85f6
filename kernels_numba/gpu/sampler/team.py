"""The blocks that share a row. A pass goes: reclaim, write, publish, read the others', release."""

from kernels_numba.gpu.primitives import bit_length, cluster_arrive, cluster_size, cluster_wait
from kernels_numba.gpu.runtime import cuda, device, i64


@device
def team_line() -> int:
    return i64(cuda.blockIdx.x) >> (bit_length(cluster_size()) - 1)


@device
def team_place() -> int:
    return i64(cuda.blockIdx.x) & (cluster_size() - 1)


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
