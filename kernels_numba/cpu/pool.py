"""Block tables: the operations on sequences. Each validates first and commits second."""

import numpy as np

from kernels_numba.cpu.pool_blocks import check_room, drop, peek, reference, take
from kernels_numba.cpu.pool_state import Array, State, fail, helper, kernel, state_of
from kernels_numba.cpu.prefix import growth, is_open, lookup, store_tokens
from kernels_numba.pool_layout import (
    ALREADY_OPEN,
    ARENA_TOP,
    BLANKS,
    BLOCK_SIZE,
    CACHED,
    CAPACITY,
    HEIR,
    LENGTH,
    LISTED,
    LISTED_BLOCKS,
    LISTED_TWICE,
    NAMED_VICTIMS,
    NEEDS_ARENA,
    NEEDS_SEQS,
    NEGATIVE,
    NONE,
    NOT_OPEN,
    REFS,
    SALT,
    SEQ_FIELDS,
    SHARED,
    SHORT,
    SMALLEST_TABLE,
    STAMP,
    START,
    STORED,
    TAKEN,
    WRONG_SHAPE,
)


@helper
def blocks_for(tokens: int, size: int) -> int:
    # A 32-bit division is several times faster on many processors.
    if tokens + size < 2**32:
        return np.int64(np.uint32(tokens + size - 1) // np.uint32(size))  # type: ignore[return-value]
    return (tokens + size - 1) // size


@helper
def _extent(blocks: int) -> int:
    """The capacity that a table of `blocks` gets when it is made or moved."""
    return SMALLEST_TABLE + 2 * blocks


@helper
def _entries(seqs: Array, seq: int, size: int) -> slice:
    """Where a sequence's table lies in the arena."""
    return slice(seqs[START, seq], seqs[START, seq] + blocks_for(seqs[LENGTH, seq], size))


@helper
def _place(counters: Array, tables: Array, blocks: Array, capacity: int) -> int:
    """Copy a table to a new extent, and return its start."""
    start = counters[ARENA_TOP]
    counters[ARENA_TOP] += capacity
    target = tables[start:]
    for i in range(len(blocks)):
        target[i] = blocks[i]
    return start


@helper
def _check_rows(counters: Array, seqs: Array, rows: Array) -> int:
    """Mark the rows as LISTED with a new STAMP, unless one is out of range or repeats."""
    counters[STAMP] += 1
    for seq in rows:
        if seq < 0:
            return fail(counters, NEGATIVE, seq)
        if seq >= seqs.shape[1]:
            return fail(counters, NEEDS_SEQS, seq)
        if seqs[LISTED, seq] == counters[STAMP]:
            return fail(counters, LISTED_TWICE, seq)
        seqs[LISTED, seq] = counters[STAMP]
    return 0


@helper
def check_open_rows(counters: Array, seqs: Array, rows: Array, values: int) -> int:
    if values != len(rows):
        return fail(counters, WRONG_SHAPE, len(rows))
    for seq in rows:
        if not is_open(seqs, seq):
            return fail(counters, NOT_OPEN, seq)
    return _check_rows(counters, seqs, rows)


@kernel
def attach(handle: Array, seq: int, found: Array, length: int, salt: int, spare: int) -> int:
    """Open a sequence on the blocks of its hits, if `length` tokens fit."""
    pool = state_of(handle)
    counters, seqs, hits = pool.counters, pool.seqs, len(found)
    if seq < 0 or seq >= seqs.shape[1]:
        return fail(counters, NEGATIVE if seq < 0 else NEEDS_SEQS, seq)
    if seqs[CAPACITY, seq]:
        return fail(counters, ALREADY_OPEN, seq)
    blocks = blocks_for(length, counters[BLOCK_SIZE])
    short = blocks + spare - counters[BLANKS] - counters[CACHED]
    for block in found:
        short -= block == NONE or pool.blocks[REFS, block] != 0
    if short > 0:
        return fail(counters, SHORT, short)
    capacity = _extent(blocks)
    if counters[ARENA_TOP] + capacity > len(pool.tables):
        return fail(counters, NEEDS_ARENA, capacity)
    reference(pool, found)
    seqs[START, seq], seqs[CAPACITY, seq] = _place(counters, pool.tables, found, capacity), capacity
    seqs[LENGTH, seq] = seqs[STORED, seq] = hits * counters[BLOCK_SIZE]
    seqs[SALT, seq] = salt
    return 0


@kernel
def admit(handle: Array, seq: int, tokens: Array, salt: int, budget: int, spare: int) -> int:
    """`lookup` and `attach`, then `extend` and `insert` up to `budget` tokens past the hit."""
    pool = state_of(handle)
    size, hits = pool.counters[BLOCK_SIZE], lookup(handle, tokens, salt)
    chunk = tokens[hits * size :][:budget]
    end = hits * size + len(chunk)
    spare = max(spare, blocks_for(end, size) - blocks_for(len(tokens), size))
    status = attach(handle, seq, pool.blocks[TAKEN, :hits], len(tokens), salt, spare)
    if status:
        return status
    take(pool, pool.tables[pool.seqs[START, seq] :][hits : blocks_for(end, size)])
    pool.seqs[LENGTH, seq], pool.counters[LISTED_BLOCKS] = end, 0
    if pool.tokens.shape[1]:
        store_tokens(pool, seq, chunk)
    return hits * size


@helper
def _step_of(grown: Array, row: int, tokens: int, earliest: int) -> int:
    """The step by which a row has grown by `tokens` since its first; past the last if none."""
    if not len(grown):
        return max(tokens, 0)
    while earliest < len(grown) and grown[earliest, row] < tokens:
        earliest += 1
    return earliest


@helper
def _count_steps(
    counters: Array, seqs: Array, rows: Array, counts: Array, grown: Array, steps: int, needs: Array
) -> int:
    """Put the blocks needed up to each step in `needs[:, 0]`; return how many steps fit."""
    size = counters[BLOCK_SIZE]
    for step in range(steps):
        needs[step, 0] = 0
    for row, seq in enumerate(rows):
        if counts[row] < 0:
            return fail(counters, NEGATIVE, counts[row])
        length = seqs[LENGTH, seq] + counts[row]
        blocks = blocks_for(length, size)
        needs[0, 0] += blocks - blocks_for(seqs[LENGTH, seq], size)
        step = _step_of(grown, row, blocks * size - length + 1, np.int64(0))
        while step < steps:
            needs[step, 0] += 1
            blocks += 1
            step = _step_of(grown, row, blocks * size - length + 1, step)
    if needs[0, 0] > counters[BLANKS] + counters[CACHED]:
        return check_room(counters, needs[0, 0])
    # A policy's later choices could depend on the earlier steps, so only the first step may evict.
    room = counters[BLANKS] + counters[CACHED]
    if counters[NAMED_VICTIMS]:
        room = max(counters[BLANKS], needs[0, 0])
    for step in range(1, steps):
        needs[step, 0] += needs[step - 1, 0]
        if needs[step, 0] > room:
            return step
    return steps


@kernel
def extend(
    handle: Array, rows: Array, counts: Array, grown: Array, steps: int, usage: Array, commit: bool
) -> int:
    """Add `counts`, then a token a row in each further step that fits; return the steps done.

    If `grown` has any rows, row i has `grown[s, i]` more tokens after step s than after the first.
    Without `commit` it only writes the blocks that it would take past the ends of the tables.
    """
    pool = state_of(handle)
    counters, seqs, tables, size = pool.counters, pool.seqs, pool.tables, pool.counters[BLOCK_SIZE]
    if len(counts) != len(rows):
        return fail(counters, WRONG_SHAPE, len(rows))
    if not 1 <= steps <= len(usage) or usage.shape[1] != 3 or 0 < len(grown) < steps:
        return fail(counters, WRONG_SHAPE, steps)
    status = _check_rows(counters, seqs, rows)
    if status:
        return status
    steps = _count_steps(counters, seqs, rows, counts, grown, steps, usage)
    if steps < 0:
        return steps
    wanted = 0
    for row, seq in enumerate(rows):
        length = seqs[LENGTH, seq] + counts[row] + growth(grown, steps - 1, row)
        if max(length, 1) > seqs[CAPACITY, seq] * size:
            wanted += _extent(blocks_for(length, size))
    if counters[ARENA_TOP] + wanted > len(tables):
        return fail(counters, NEEDS_ARENA, wanted)
    status = check_room(counters, usage[steps - 1, 0])
    if status:
        return status

    blanks, cached, taken = counters[BLANKS], counters[CACHED], pool.blocks[TAKEN]
    if commit:
        take(pool, taken[: usage[steps - 1, 0]])
    else:
        peek(pool, taken[: usage[steps - 1, 0]])
    for step in range(steps):  # column 1: where the step's blocks begin in `taken`
        usage[step, 1] = usage[step - 1, 0] if step else 0
    for row, seq in enumerate(rows):
        table, length = tables[_entries(seqs, seq, size)], seqs[LENGTH, seq] + counts[row]
        end = length + growth(grown, steps - 1, row)
        if commit:
            seqs[LENGTH, seq] = end
        if max(end, 1) > seqs[CAPACITY, seq] * size:
            seqs[CAPACITY, seq] = _extent(blocks_for(end, size))
            seqs[START, seq] = _place(counters, tables, table, seqs[CAPACITY, seq])
        start, i, at = seqs[START, seq], len(table), np.int64(0)
        while i * size < end:
            at = _step_of(grown, row, i * size - length + 1, at)
            tables[start + i] = taken[usage[at, 1]]
            usage[at, 1] += 1
            i += 1
    for step in range(steps):
        free = blanks - usage[step, 0]
        usage[step, 1], usage[step, 2] = cached + min(free, 0), max(free, 0)
        usage[step, 0] = len(taken) - cached - free
    return steps


@kernel
def release(handle: Array, rows: Array) -> int:
    pool = state_of(handle)
    counters, seqs = pool.counters, pool.seqs
    status = check_open_rows(counters, seqs, rows, len(rows))
    if status:
        return status
    for seq in rows:
        drop(pool, pool.tables[_entries(seqs, seq, counters[BLOCK_SIZE])])
        for field in range(SEQ_FIELDS):
            seqs[field, seq] = 0
    return 0


@helper
def _choose_heirs(counters: Array, seqs: Array, rows: Array, parents: Array) -> int:
    """Name in HEIR the sequence that takes over each old table. With NONE it is pruned."""
    for row, seq in enumerate(rows):
        needed = seq if parents[row] == NONE else parents[row]
        if not is_open(seqs, needed):
            return fail(counters, NOT_OPEN, needed)
        seqs[HEIR, seq] = seq if parents[row] == seq else NONE
    for row, parent in enumerate(parents):
        if parent != NONE:
            if seqs[LISTED, parent] != counters[STAMP]:
                seqs[HEIR, parent] = parent
            elif seqs[HEIR, parent] == NONE:
                seqs[HEIR, parent] = rows[row]
    return 0


@helper
def _share(pool: State, rows: Array, parents: Array, change: int) -> None:
    """Change the refcounts of the full blocks that forks share with their parents."""
    seqs, refs, shared = pool.seqs, pool.blocks[REFS], 0
    for row, parent in enumerate(parents):
        if parent != NONE and seqs[HEIR, parent] != rows[row]:
            start = seqs[START, parent]
            for i in range(start, start + seqs[LENGTH, parent] // pool.counters[BLOCK_SIZE]):
                block = np.uint32(pool.tables[i])
                if np.int32(block) == NONE:
                    continue
                shared += 2 * refs[block] + change == 3  # between one reference and two
                refs[block] += change
    pool.counters[SHARED] += change * shared


@helper
def _count_dying(pool: State, rows: Array) -> int:
    """How many blocks only the pruned tables reference."""
    refs, dying = pool.blocks[REFS], 0
    for change in (-1, 1):
        for seq in rows:
            if pool.seqs[HEIR, seq] == NONE:
                for block in pool.tables[_entries(pool.seqs, seq, pool.counters[BLOCK_SIZE])]:
                    if block != NONE:
                        refs[block] += change
                        dying += refs[block] == 0
    return dying


@kernel
def relink(handle: Array, rows: Array, parents: Array, work: Array) -> int:
    """The beam update, all but its copies, for which it guarantees room.

    Returns how many rows still point at a parent's partial tail, and lists them in `work[-1]` for
    `copy_tails`. The rest of `work`, int64 [SEQ_FIELDS + 1, at least rows], is scratch.
    """
    pool = state_of(handle)
    counters, seqs, tables, size = pool.counters, pool.seqs, pool.tables, pool.counters[BLOCK_SIZE]
    if len(parents) != len(rows):
        return fail(counters, WRONG_SHAPE, len(rows))
    status = _check_rows(counters, seqs, rows) or _choose_heirs(counters, seqs, rows, parents)
    if status:
        return status
    copies = wanted = 0
    for row, parent in enumerate(parents):
        if parent != NONE and seqs[HEIR, parent] != rows[row]:
            wanted += _extent(blocks_for(seqs[LENGTH, parent], size))
            if seqs[LENGTH, parent] % size:
                work[SEQ_FIELDS, copies] = rows[row]
                copies += 1
    if counters[ARENA_TOP] + wanted > len(tables):
        return fail(counters, NEEDS_ARENA, wanted)
    _share(pool, rows, parents, np.int64(1))
    short = copies - counters[BLANKS] - counters[CACHED]
    if short > 0:
        short -= _count_dying(pool, rows)
    if short > 0:
        _share(pool, rows, parents, np.int64(-1))
        return fail(counters, SHORT, short)

    for row, parent in enumerate(parents):
        if seqs[HEIR, rows[row]] == NONE:
            drop(pool, tables[_entries(seqs, rows[row], size)])
        for field in range(SEQ_FIELDS):
            work[field, row] = 0 if parent == NONE else seqs[field, parent]
        if parent != NONE and seqs[HEIR, parent] != rows[row]:
            table = tables[_entries(seqs, parent, size)]
            work[CAPACITY, row] = _extent(len(table))
            work[START, row] = _place(counters, tables, table, work[CAPACITY, row])
    for row, seq in enumerate(rows):
        for field in range(SEQ_FIELDS):
            seqs[field, seq] = work[field, row]
    return copies


@kernel
def copy_tails(handle: Array, work: Array, copies: Array) -> int:
    """Give the rows that `relink` listed tails of their own, and note (source, target) for each."""
    pool = state_of(handle)
    status = check_room(pool.counters, len(copies))
    if status:
        return status
    targets = pool.blocks[TAKEN, : len(copies)]
    take(pool, targets)
    for i, target in enumerate(targets):
        seq = work[SEQ_FIELDS, i]
        last = pool.seqs[START, seq] + pool.seqs[LENGTH, seq] // pool.counters[BLOCK_SIZE]
        source, pool.tables[last] = pool.tables[last], target
        copies[i, 0], copies[i, 1] = source, target
        for slot in range(pool.tokens.shape[1]):
            pool.tokens[target, slot] = pool.tokens[source, slot]
    return 0


@kernel
def repack(handle: Array, arena: Array) -> None:
    """Move every table to the front of a new arena, in the order of the sequences."""
    pool = state_of(handle)
    counters, seqs = pool.counters, pool.seqs
    counters[ARENA_TOP] = 0
    for seq in range(seqs.shape[1]):
        table = pool.tables[_entries(seqs, np.int32(seq), counters[BLOCK_SIZE])]
        seqs[START, seq] = _place(counters, arena, table, seqs[CAPACITY, seq])
