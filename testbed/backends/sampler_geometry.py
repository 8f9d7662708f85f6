"""How the sampler's kernels are laid out on a GPU. Only speed and memory depend on it."""

import functools
from typing import NamedTuple

from testbed.backends.gpu import Gpu, Kernel
from testbed.backends.gpu_arguments import Logits
from testbed.core.errors import BackendError

# As in the kernels.
TILE, GROUP, PACK, WARP = 1024, 32, 8, 32
_WORKSPACE_BYTES, _MAX_GROUPED_VOCAB, _NODE_BYTES = 51584, 1 << 19, 8
_STATIC_SHARED_BYTES = 4096
_MARK_BYTES, _MAX_SHARED_MARKS = 8, 6144


def threads_of(gpu: Gpu) -> int:
    return min(512, gpu.max_block)


def tiles_in(vocab: int) -> int:
    return -(-vocab // TILE)


def whole_loads(nbytes: int) -> int:
    return -(-nbytes // 16) * 16


def is_aligned(logits: Logits, dtype: str) -> bool:
    """Whether the rows can be read 16 bytes at a time."""
    dense = logits.item_stride == (4 if dtype == "float32" else 2) and logits.vocab % PACK == 0
    steps = logits.row_stride * (logits.rows > 1) | logits.place_stride * (logits.places > 1)
    return dense and (logits.address | steps) % 16 == 0


def is_crowded(gpu: Gpu, outputs: int) -> bool:
    """Whether blocks share multiprocessors. They then have half the registers, and no clusters."""
    return outputs > gpu.multiprocessors


@functools.lru_cache(maxsize=4096)
def cluster_size(gpu: Gpu, kernel: Kernel, outputs: int, vocab: int, shared: int) -> int:
    """The blocks that share a row.

    Few rows are split until they fill the GPU, since their time is all latency. A cluster must lie
    in one group of multiprocessors, so only the driver knows how many fit.
    """
    most = min(gpu.max_cluster, tiles_in(vocab) // 2, gpu.multiprocessors // max(outputs, 1))
    for blocks in range(most, 1, -1):
        if kernel.clusters_at_once(blocks, threads_of(gpu), shared) >= outputs:
            return blocks
    return 1


def shared_memory(gpu: Gpu, vocab: int, raw_logprobs: bool) -> tuple[bool, int]:
    """Whether a block keeps maxima by tile alone and not by group, and the bytes that it needs."""
    tiles = tiles_in(vocab)
    fixed = _WORKSPACE_BYTES + (48 if raw_logprobs else 32) * tiles
    room = gpu.max_shared - _STATIC_SHARED_BYTES
    by_group, by_tile = fixed + 4 * WARP * tiles, fixed + 16 * -(-tiles // 4)
    if vocab <= _MAX_GROUPED_VOCAB and by_group <= room:
        return False, by_group
    if by_tile > room:
        raise BackendError(
            f"a vocabulary of {vocab:,} needs {by_tile // 1024 + 5} KiB of shared memory, and this "
            f"GPU has {gpu.max_shared // 1024} KiB: use the cpu back end"
        )
    return True, by_tile


class EditLayout(NamedTuple):
    """As in edit.cu, and then the bytes of an output's patches and of a block's shared memory."""

    marks_at: int
    chunk: int
    marks: int
    stride: int
    shared: int


def edit_layout(gpu: Gpu, vocab: int, entries: int) -> EditLayout:
    """For lists that name at most so many tokens."""
    tiles, values = tiles_in(vocab), min(entries, vocab)
    marks, bytes_a_tile = min(values, _MAX_SHARED_MARKS), WARP * _NODE_BYTES
    room = gpu.max_shared - _STATIC_SHARED_BYTES - _MARK_BYTES * marks
    chunk_tiles = min(tiles, threads_of(gpu) // 2, room // bytes_a_tile)
    # A node's room also goes to the count of bytes, each chunk's padding, and twice to a failure.
    nodes = tiles + min(values, WARP * tiles) + -(-tiles // chunk_tiles) + 3
    marks_at = whole_loads(_NODE_BYTES * nodes + 4 * values)
    stride = whole_loads(marks_at + (_MARK_BYTES * values if values > marks else 0))
    shared = chunk_tiles * bytes_a_tile + _MARK_BYTES * marks
    return EditLayout(marks_at, chunk_tiles * TILE, marks, stride, shared)
