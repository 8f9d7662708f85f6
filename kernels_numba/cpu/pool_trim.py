"""Giving blocks back while a sequence lives on: from its end, and from behind its window."""

from kernels_numba.cpu.pool import blocks_for, check_open_rows
from kernels_numba.cpu.pool_blocks import drop
from kernels_numba.cpu.pool_state import Array, fail, helper, kernel, state_of
from kernels_numba.pool_layout import (
    BLANKS,
    BLOCK_SIZE,
    CACHED,
    CANNOT_TRUNCATE,
    HOLDS,
    KEYED,
    LENGTH,
    NO_ROOM,
    NONE,
    REFS,
    START,
    STORED,
    WINDOW,
)


@kernel
def truncate(handle: Array, rows: Array, lengths: Array) -> int:
    pool = state_of(handle)
    counters, seqs, blocks, size = pool.counters, pool.seqs, pool.blocks, pool.counters[BLOCK_SIZE]
    status = check_open_rows(counters, seqs, rows, len(lengths))
    if status:
        return status
    for row, seq in enumerate(rows):
        if not seqs[STORED, seq] <= lengths[row] <= seqs[LENGTH, seq]:
            return fail(counters, CANNOT_TRUNCATE, seq)
        if lengths[row] % size:  # it will write to its last block, so nobody else may read that
            tail = pool.tables[seqs[START, seq] + lengths[row] // size]
            if tail == NONE or blocks[KEYED, tail] or blocks[REFS, tail] > 1 + blocks[HOLDS, tail]:
                return fail(counters, CANNOT_TRUNCATE, seq)
    for row, seq in enumerate(rows):
        table = pool.tables[seqs[START, seq] :][: blocks_for(seqs[LENGTH, seq], size)]
        seqs[LENGTH, seq] = lengths[row]
        if blocks_for(seqs[LENGTH, seq], size) < len(table):
            drop(pool, table[blocks_for(seqs[LENGTH, seq], size) :])
    return 0


@helper
def _behind(seqs: Array, seq: int, position: int, size: int) -> int:
    """How many blocks lie wholly before the window of a query at `position`."""
    return max(position + 1 - seqs[WINDOW, seq], 0) // size if seqs[WINDOW, seq] else 0


@kernel
def slide(
    handle: Array, rows: Array, positions: Array, steps: int, usage: Array, log: Array
) -> int:
    """Free what lies behind the windows of queries at `positions`.

    With several `steps`, go through the `steps - 1` queries up to those, and correct `usage` from
    its second row on. Returns how many (sequence, blocks behind) pairs it has listed in `log`.
    """
    pool = state_of(handle)
    counters, seqs, size = pool.counters, pool.seqs, pool.counters[BLOCK_SIZE]
    status = check_open_rows(counters, seqs, rows, len(positions))
    if status:
        return status
    for row, seq in enumerate(rows):
        if not 0 <= positions[row] <= seqs[LENGTH, seq]:
            return fail(counters, NO_ROOM, seq)
    listed, cached, blanks = 0, counters[CACHED], counters[BLANKS]
    for step in range(min(steps - 1, 1), steps):
        for row, seq in enumerate(rows):
            table = pool.tables[seqs[START, seq] :]
            first = end = _behind(seqs, seq, positions[row] - (steps - 1 - step), size)
            while first and table[first - 1] != NONE:
                first -= 1
            if first < end:
                drop(pool, table[first:end])
                for i in range(first, end):
                    table[i] = NONE
                log[0, listed], log[1, listed] = seq, end
                listed += 1
        if step:
            usage[step, 0] -= counters[CACHED] - cached + counters[BLANKS] - blanks
            usage[step, 1] += counters[CACHED] - cached
            usage[step, 2] += counters[BLANKS] - blanks
    return listed


@kernel
def steps_while_shared(handle: Array, rows: Array, positions: Array, steps: int) -> int:
    """How many queries in a row, from `positions` on, leave every shared block in their windows."""
    pool = state_of(handle)
    seqs, size = pool.seqs, pool.counters[BLOCK_SIZE]
    for row, seq in enumerate(rows):
        table = pool.tables[seqs[START, seq] :][: blocks_for(seqs[LENGTH, seq], size)]
        for i in range(len(table) if seqs[WINDOW, seq] else 0):
            if table[i] != NONE and pool.blocks[REFS, table[i]] > 1:
                steps = min(steps, max((i + 1) * size + seqs[WINDOW, seq] - 1 - positions[row], 1))
                break
    return steps
