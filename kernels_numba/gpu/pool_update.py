"""The beam update, which is also the fork and the release, in six phases.

A table goes to one heir as it is; other children are forks; a table with no heir is pruned.
Until `judge_update` accepts, only refcounts have changed, and `share` can change them back.
"""

from numpy import int32, int64

from kernels_numba import pool_layout as at
from kernels_numba.gpu.block import WARP, block_exclusive_sum, lane_id
from kernels_numba.gpu.pool_blocks import (
    Array,
    Pool,
    blank_part,
    check_room,
    dies,
    keyed_part,
    put_back,
    reserve_free_order,
    take,
    ticket,
)
from kernels_numba.gpu.pool_tables import blocks_for, extent, first_row, full_blocks, row_stride
from kernels_numba.gpu.primitives import view, warp_broadcast, warp_inclusive_sum, warp_sum
from kernels_numba.gpu.runtime import cuda, device


@device
def _claim(stamp: int, row: int, own_parent: bool) -> int:
    """A parent that lives on keeps its table. Otherwise its first child wins."""
    return ticket(stamp, 0x7FFFFFFF if own_parent else 0x7FFFFFFE - row)


@device
def plan_update(pool: Pool, rows: Array, parents: Array, size: int) -> None:
    counters = view(pool.counters, int64)
    listed, heirs = view(pool.listed, int64), view(pool.heirs, int64)
    starts, lengths = view(pool.starts, int64), view(pool.lengths, int64)
    stamp, top, wanted, copies = counters[at.STAMP] + 1, counters[at.ARENA_TOP], 0, 0
    row = cuda.threadIdx.x
    while row < size:
        listed[rows[row]] = stamp
        if parents[row] != at.NONE:
            cuda.atomic.max(heirs, parents[row], _claim(stamp, row, parents[row] == rows[row]))
        row += cuda.blockDim.x
    cuda.syncthreads()
    first = 0
    while first < size:
        row = first + cuda.threadIdx.x
        seq = rows[row] if row < size else 0
        parent = parents[row] if row < size else at.NONE
        start, capacity, length, fork = 0, 0, 0, False
        if parent != at.NONE:
            start, length = starts[parent], lengths[parent]
            capacity = view(pool.capacities, int64)[parent]
            fork = (listed[parent] != stamp) | (heirs[parent] != _claim(stamp, row, parent == seq))
        old_start, old_length, pruned = starts[seq], lengths[seq], heirs[seq] < ticket(stamp, 0)
        full = full_blocks(pool, length)
        partial = fork and full * pool.block_size != length
        if fork:
            capacity = extent(full + partial)
        entries_before, new_entries = block_exclusive_sum(capacity if fork else 0)
        copies_before, new_copies = block_exclusive_sum(partial)
        fork_start = top + wanted + entries_before
        if partial:
            view(pool.tails, int64)[copies + copies_before] = fork_start + full
        if row < size:
            view(pool.row_seq, int64)[row] = seq
            view(pool.new_start, int64)[row] = fork_start if fork else start
            view(pool.new_capacity, int64)[row] = capacity
            view(pool.new_length, int64)[row] = length
            view(pool.forked_from, int64)[row] = start if fork else at.NONE
            view(pool.old_start, int64)[row] = old_start
            view(pool.pruned_blocks, int64)[row] = blocks_for(pool, old_length) if pruned else 0
        wanted, copies = wanted + new_entries, copies + new_copies
        first += cuda.blockDim.x
    check_room(pool, 0, wanted)
    if cuda.threadIdx.x == 0:
        counters[at.STAMP], counters[at.WANTED], counters[at.COPIES] = stamp, wanted, copies


@device
def share(pool: Pool, size: int, change: int) -> None:
    """Wide. Forks copy their tables and reference the full blocks; pruned tables let go of theirs.

    With `change` -1 the refcounts go back.
    """
    refs, tables = view(pool.refs, int32), view(pool.tables, int32)
    stamp = view(pool.counters, int64)[at.STAMP]
    row = first_row()
    while row < size:
        source, start = view(pool.forked_from, int64)[row], view(pool.new_start, int64)[row]
        length = 0 if source == at.NONE else view(pool.new_length, int64)[row]
        old, pruned = view(pool.old_start, int64)[row], view(pool.pruned_blocks, int64)[row]
        blocks, full = blocks_for(pool, length), full_blocks(pool, length)
        i, end = lane_id(), max(blocks, pruned)
        while i < end:
            kept = tables[source + i] if i < blocks else at.NONE
            lost = tables[old + i] if i < pruned else at.NONE
            if i < blocks:
                tables[start + i] = kept
            if i >= full:
                kept = at.NONE
            if kept == lost:  # beams share most of their blocks, and this one lives on
                kept = lost = at.NONE
            if kept != at.NONE:
                cuda.atomic.add(refs, kept, change)
            if lost != at.NONE:
                cuda.atomic.add(refs, lost, -change)
                cuda.atomic.max(view(pool.tickets, int64), lost, ticket(stamp, row))
            i += WARP
        row += row_stride()


@device
def count_dying(pool: Pool, size: int) -> None:
    """Wide."""
    stamp = view(pool.counters, int64)[at.STAMP]
    row = first_row()
    while row < size:
        old, dying = view(pool.old_start, int64)[row], 0
        i, end = lane_id(), view(pool.pruned_blocks, int64)[row]
        while i < end:
            dying += dies(pool, view(pool.tables, int32)[old + i], ticket(stamp, row))
            i += WARP
        dying = warp_sum(dying)
        if lane_id() == 0:
            view(pool.dying, int64)[row] = dying
        row += row_stride()


@device
def judge_update(pool: Pool, size: int) -> None:
    counters, dying = view(pool.counters, int64), 0
    first = 0
    while first < size:
        row = first + cuda.threadIdx.x
        before, total = block_exclusive_sum(view(pool.dying, int64)[row] if row < size else 0)
        if row < size:
            view(pool.dying_before, int64)[row] = dying + before
        dying += total
        first += cuda.blockDim.x
    if not check_room(pool, counters[at.COPIES] - blank_part(dying) - keyed_part(dying), 0):
        return
    row = cuda.threadIdx.x
    while row < size:
        seq, start = view(pool.row_seq, int64)[row], view(pool.new_start, int64)[row]
        capacity, length = view(pool.new_capacity, int64)[row], view(pool.new_length, int64)[row]
        view(pool.starts, int64)[seq] = start
        view(pool.capacities, int64)[seq] = capacity
        view(pool.lengths, int64)[seq] = length
        row += cuda.blockDim.x
    reserve_free_order(pool, dying)
    if cuda.threadIdx.x == 0:
        counters[at.ARENA_TOP] += counters[at.WANTED]


@device
def settle(pool: Pool, size: int) -> None:
    """Wide. Walk each pruned table from its tail, and put its dying blocks in the free order."""
    stamp, tables = view(pool.counters, int64)[at.STAMP], view(pool.tables, int32)
    row = first_row()
    while row < size:
        old, left = view(pool.old_start, int64)[row], view(pool.pruned_blocks, int64)[row]
        walk, earlier, done = view(pool.dying, int64)[row], view(pool.dying_before, int64)[row], 0
        while done != walk:
            block = tables[old + left - 1 - lane_id()] if lane_id() < left else at.NONE
            mine = 0 if block == at.NONE else dies(pool, block, ticket(stamp, row))
            through_me = warp_inclusive_sum(mine)
            if mine:
                put_back(pool, block, earlier, walk, done + through_me - mine)
            done, left = done + warp_broadcast(through_me, WARP - 1), left - WARP
        row += row_stride()


@device
def copy_tails(pool: Pool) -> None:
    """Give forks tails of their own. KV is to be copied from SOURCES to TAKEN."""
    copies, tables = view(pool.counters, int64)[at.COPIES], view(pool.tables, int32)
    take(pool, copies, True)
    i = cuda.threadIdx.x
    while i < copies:
        tail = view(pool.tails, int64)[i]
        view(pool.sources, int32)[i], tables[tail] = tables[tail], view(pool.taken, int32)[i]
        i += cuda.blockDim.x
