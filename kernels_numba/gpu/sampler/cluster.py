"""The blocks that share a row. A pass goes: reclaim, write, publish, read the others', release."""

from kernels_numba.gpu import primitives
from kernels_numba.gpu.primitives import about_one_over, cluster_arrive, cluster_wait
from kernels_numba.gpu.runtime import cuda, device, f32, i64, u32

from .variant import RESIDENT

MAX_CLUSTER = 16
_RELAXED, _PUBLISH, _RELEASE_WRITES = range(3)


@device
def cluster_size() -> int:
    """Where blocks share a multiprocessor there are rows enough, and no clusters."""
    return primitives.cluster_size() if RESIDENT == 1 else i64(1)


@device
def cluster_index() -> int:
    """Reading %clusterid compiles to a whole integer division."""
    if cluster_size() == 1:
        return i64(cuda.blockIdx.x)
    return i64(u32((f32(cuda.blockIdx.x) + f32(0.5)) * about_one_over(f32(u32(cluster_size())))))


@device
def block_in_cluster() -> int:
    return primitives.cluster_block() if RESIDENT == 1 else i64(0)


@device
def cluster_share(n: int) -> int:
    """A block's share of n things. The last blocks may have fewer, or none."""
    if cluster_size() == 1:
        return i64(n)
    rounded_up = f32(u32(n + cluster_size())) - f32(0.5)
    return i64(u32(rounded_up * about_one_over(f32(u32(cluster_size())))))


@device
def cluster_publish() -> None:
    cuda.syncthreads()
    if cluster_size() > 1:
        cluster_arrive(_PUBLISH)
        cluster_wait()


@device
def cluster_release() -> None:
    """Whatever was read from another block must have been used, and a barrier passed since.

    A barrier alone does not wait for a remote load, and the other block may exit before it arrives.
    """
    if cluster_size() > 1:
        cluster_arrive(_RELAXED)


@device
def cluster_release_writes() -> None:
    """The same, after writing to another block."""
    if cluster_size() > 1:
        cluster_arrive(_RELEASE_WRITES)


@device
def cluster_reclaim() -> None:
    """Wait until nobody reads this block's memory. It must also come before the block exits."""
    if cluster_size() > 1:
        cluster_wait()
