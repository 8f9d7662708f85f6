"""The arrays of a block pool on the host. `kernels_numba.pool_layout` names their rows."""

from typing import Any, NamedTuple

import numpy as np
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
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


_ITEMS_AND_DIMENSIONS = (
    *((types.int64, 1), (types.int32, 2), (types.int32, 1), (types.int64, 2)),
    *((types.int32, 1), (types.int64, 2), (types.int32, 1), (types.int32, 2)),
)


def handle_of(state: State) -> Array:
    """The addresses and shapes of a state's arrays, valid while the state lives.

    Kernels take this one array, because unboxing eight would be most of the time of a call.
    """
    return np.array([(a.ctypes.data, a.shape[0], a.shape[-1]) for a in state], np.int64)


@intrinsic
def state_of(typing: Any, handle: Any) -> Any:
    """The inverse of `handle_of`, inside a kernel."""
    kinds = [types.Array(item, dimensions, "C") for item, dimensions in _ITEMS_AND_DIMENSIONS]
    state = types.NamedTuple(kinds, State)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        words = context.make_array(handle)(context, builder, arguments[0]).data
        arrays = []
        for row, kind in enumerate(kinds):
            places = (cgutils.intp_t(3 * row + i) for i in range(1 + kind.ndim))
            address, *shape = (builder.load(builder.gep(words, [place])) for place in places)
            size = cgutils.intp_t(kind.dtype.bitwidth // 8)
            strides = [builder.mul(shape[-1], size), size][-kind.ndim :]
            array = context.make_array(kind)(context, builder)
            data = builder.inttoptr(address, array.data.type)
            context.populate_array(
                array, data=data, shape=shape, strides=strides, itemsize=size, meminfo=None
            )
            arrays.append(array._getvalue())
        return context.make_tuple(builder, state, arrays)

    return state(handle), generate


@jit(inline="always")  # or it is compiled anew for each constant
def fail(counters: Array, status: int, detail: int) -> int:
    counters[DETAIL] = detail
    return status
