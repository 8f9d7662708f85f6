"""Block tables: opening, extending and repacking them."""

from typing import Any

import numpy as np
from numpy import int32, int64

from kernels_numba import pool_layout as at
from kernels_numba.gpu.block import (
    WARP,
    block_exclusive_sum,
    block_sum,
    lane_id,
    warp_count,
    warp_id,
)
from kernels_numba.gpu.pool_blocks import (
    Array,
    Pool,
    check_room,
    drop,
    reference,
    report,
    take,
)
from kernels_numba.gpu.primitives import bit_length, view, warp_ballot, warp_broadcast
from kernels_numba.gpu.runtime import cuda, device

# A span is its steps, whether to commit, whether rows grow unevenly, and then by how much.
STEPS, COMMIT, UNEVEN, GROWN = range(4)


@device
def full_blocks(pool: Pool, tokens: int) -> Any:
    """A sequence is shorter than 2**32 tokens, and a 64-bit division is a long subroutine."""
    return int64(np.uint32(tokens) // np.uint32(pool.block_size))


@device
def blocks_for(pool: Pool, tokens: int) -> int:
    return full_blocks(pool, tokens - 1) + 1 if tokens else 0


@device
def extent(blocks: int) -> int:
    return at.SMALLEST_TABLE + 2 * blocks


# In a wide operation, a warp takes a row.
@device
def first_row() -> int:
    return cuda.blockIdx.x * warp_count() + warp_id()


@device
def row_stride() -> int:
    return cuda.gridDim.x * warp_count()


@device
def _copy_each(target: Array, to: int, source: Array, start: int, count: int) -> None:
    """Each lane has a copy to make, and its warp helps with the long ones."""
    if count == 1:
        target[to] = source[start]
    waiting = int64(warp_ballot(count > 1))
    while waiting:
        lane = bit_length(np.uint64(waiting)) - 1
        waiting ^= 1 << lane
        lane_to, lane_start = warp_broadcast(to, lane), warp_broadcast(start, lane)
        i, end = lane_id(), warp_broadcast(count, lane)
        while i < end:
            target[lane_to + i] = source[lane_start + i]
            i += WARP


@device
def attach(pool: Pool, hits: Array, count: int, seq: int, blocks: int, spare: int) -> None:
    """Open a sequence on its cache hits, if all of its `blocks`, and `spare` more, would fit."""
    counters, in_use = view(pool.counters, int64), 0
    i = cuda.threadIdx.x
    while i < count:
        in_use += 1 if hits[i] == at.NONE or view(pool.refs, int32)[hits[i]] != 0 else 0
        i += cuda.blockDim.x
    start = counters[at.ARENA_TOP]
    if not check_room(pool, blocks + spare - block_sum(in_use), extent(blocks)):
        return
    reference(pool, hits, count)
    i = cuda.threadIdx.x
    while i < count:
        view(pool.tables, int32)[start + i] = hits[i]
        i += cuda.blockDim.x
    if cuda.threadIdx.x == 0:
        view(pool.starts, int64)[seq], view(pool.capacities, int64)[seq] = start, extent(blocks)
        view(pool.lengths, int64)[seq] = count * pool.block_size
        counters[at.ARENA_TOP] = start + extent(blocks)


@device
def _outgrown(pool: Pool, seq: int, blocks: int) -> int:
    """The new extent of a table that grows to `blocks`, or 0 if it can stay."""
    capacity = view(pool.capacities, int64)[seq]
    return extent(blocks) if blocks > capacity or capacity == 0 else 0


@device
def _gain(counts: Array, size: int, span: Array, step: int, row: int) -> Any:
    """The tokens that a row gains up to `step`."""
    return counts[row] + (int64(span[GROWN + step * size + row]) if span[UNEVEN] else int64(step))


@device
def _relocate(pool: Pool, rows: Array, counts: Array, size: int, span: Array) -> None:
    counters, tables = view(pool.counters, int64), view(pool.tables, int32)
    top = counters[at.ARENA_TOP]
    first = 0
    while first < size:
        row = first + cuda.threadIdx.x
        seq = length = start = wanted = 0
        if row < size:
            seq = rows[row]
            length, start = view(pool.lengths, int64)[seq], view(pool.starts, int64)[seq]
            end = length + _gain(counts, size, span, span[STEPS] - 1, row)
            wanted = _outgrown(pool, seq, blocks_for(pool, end))
        before, total = block_exclusive_sum(wanted)
        _copy_each(tables, top + before, tables, start, blocks_for(pool, length) if wanted else 0)
        if wanted:
            view(pool.starts, int64)[seq], view(pool.capacities, int64)[seq] = top + before, wanted
        top += total
        first += cuda.blockDim.x
    if cuda.threadIdx.x == 0:
        counters[at.ARENA_TOP] = top


@device
def extend(pool: Pool, rows: Array, counts: Array, size: int, span: Array) -> None:
    """Add `counts`, then a token a row in each further step. Blocks go out in (step, row) order.

    Without `commit` they are only written past the ends of the tables.
    """
    lengths, steps, commit = view(pool.lengths, int64), int64(span[STEPS]), span[COMMIT] != 0
    needed = wanted = done = first = 0
    row = cuda.threadIdx.x
    while row < size:
        length = lengths[rows[row]]
        blocks = blocks_for(pool, length + _gain(counts, size, span, steps - 1, row))
        needed += blocks - blocks_for(pool, length)
        wanted += _outgrown(pool, rows[row], blocks)
        row += cuda.blockDim.x
    needed, wanted = block_sum(needed), block_sum(wanted)
    if not check_room(pool, needed, wanted):
        return
    if wanted:
        _relocate(pool, rows, counts, size, span)
    take(pool, needed, commit)
    while done < needed:
        step = (first + cuda.threadIdx.x) // size
        row = first + cuda.threadIdx.x - step * size
        had = count = 0
        if step < steps:
            length = lengths[rows[row]]
            after = length + _gain(counts, size, span, step, row)
            if step:
                length += _gain(counts, size, span, step - 1, row)
            had = blocks_for(pool, length)
            count = blocks_for(pool, after) - had
        to = view(pool.starts, int64)[rows[row]] + had
        before, total = block_exclusive_sum(count)
        _copy_each(view(pool.tables, int32), to, view(pool.taken, int32), done + before, count)
        done, first = done + total, first + cuda.blockDim.x
    row = cuda.threadIdx.x
    while row < size and commit:
        lengths[rows[row]] += _gain(counts, size, span, steps - 1, row)
        row += cuda.blockDim.x


@device
def truncate(pool: Pool, rows: Array, lengths: Array, size: int) -> None:
    """Few rows lose a block, so they take turns. The host has checked the lengths."""
    row = 0
    while row < size:
        had = blocks_for(pool, view(pool.lengths, int64)[rows[row]])
        kept = blocks_for(pool, int64(lengths[row]))
        if kept < had:
            first = view(pool.starts, int64)[rows[row]] + kept
            drop(pool, view(pool.tables + 4 * first, int32), had - kept)
        row += 1
    report(pool, 0, 0)
    row = cuda.threadIdx.x
    while row < size:
        view(pool.lengths, int64)[rows[row]] = lengths[row]
        row += cuda.blockDim.x


@device
def slide(pool: Pool, rows: Array, behind: Array, size: int) -> None:
    """Make the first `behind[row]` blocks of each row null, in turn."""
    row = 0
    while row < size:
        table = view(pool.tables + 4 * view(pool.starts, int64)[rows[row]], int32)
        drop(pool, table, int64(behind[row]))
        cuda.syncthreads()
        i = cuda.threadIdx.x
        while i < behind[row]:
            table[i] = at.NONE
            i += cuda.blockDim.x
        row += 1
    report(pool, 0, 0)


@device
def plan_repack(pool: Pool) -> None:
    """Give every table a place at the front of the other arena."""
    counters, starts = view(pool.counters, int64), view(pool.starts, int64)
    top = base = pool.arena_size if counters[at.ARENA_END] <= pool.arena_size else 0
    first = 0
    while first < pool.num_seqs:
        seq = first + cuda.threadIdx.x
        capacity = view(pool.capacities, int64)[seq] if seq < pool.num_seqs else 0
        before, total = block_exclusive_sum(capacity)
        if capacity:
            view(pool.old_start, int64)[seq], starts[seq] = starts[seq], top + before
        top += total
        first += cuda.blockDim.x
    if cuda.threadIdx.x == 0:
        counters[at.ARENA_TOP], counters[at.ARENA_END] = top, base + pool.arena_size


@device
def move_tables(pool: Pool) -> None:
    """Wide."""
    tables = view(pool.tables, int32)
    seq = first_row()
    while seq < pool.num_seqs:
        old, start = view(pool.old_start, int64)[seq], view(pool.starts, int64)[seq]
        i, end = lane_id(), blocks_for(pool, view(pool.lengths, int64)[seq])
        while i < end:
            tables[start + i] = tables[old + i]
            i += WARP
        seq += row_stride()
