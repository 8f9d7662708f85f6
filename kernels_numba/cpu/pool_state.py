"""The arrays of a block pool on the host. `kernels_numba.pool_layout` names their rows."""

from typing import Any, NamedTuple

from numpy.typing import NDArray

from kernels_numba.cpu.jit import jit
from kernels_numba.pool_layout import DETAIL

Array = NDArray[Any]

# Nothing here allocates, and counting references to the arrays would cost more than the work.
kernel = jit(_nrt=False, nogil=False)
helper = jit(_nrt=False, no_cpython_wrapper=True)


class State(NamedTuple):
    counters: Array  # int64 [COUNTERS]
    blocks: Array  # int32 [BLOCK_ROWS, blocks]
    queue: Array  # int32 [2 * blocks]: cached blocks that nobody references, oldest first
    seqs: Array  # int64 [SEQ_ROWS, sequences]
    tables: Array  # int32: the arena
    entries: Array  # int64 [blocks + 1, ENTRY_FIELDS]: the prefix index
    buckets: Array  # int32 [a power of two]
    tokens: Array  # int32 [blocks + 1, block size, or 0 with no cache]: what each block holds


@helper
def fail(counters: Array, status: int, detail: int) -> int:
    counters[DETAIL] = detail
    return status
