"""Refcounts and the free order of a block pool: the operations on lists of blocks.

Unless it says "wide", a function is called by all threads of one thread block. Blocks are handed
out and put back by prefix sums; atomics only add and take maxima, so the order in which they land
never shows. Loops over threads are `while` loops: a `range` with a step costs a 64-bit division and
is unrolled, which doubles the code.
"""

from typing import Any, NamedTuple

from numpy import int32, int64

from kernels_numba import pool_layout as at
from kernels_numba.gpu.block import block_exclusive_sum, block_max, block_sum
from kernels_numba.gpu.primitives import view
from kernels_numba.gpu.runtime import cuda, device

Array = Any


class Pool(NamedTuple):
    """Addresses and sizes. `kernels_numba.pool_layout` explains the arrays."""

    # int32: the rows of `blocks`
    refs: int
    holds: int
    keyed: int
    places: int
    stack: int
    taken: int
    sources: int
    # int64, by sequence
    starts: int
    capacities: int
    lengths: int
    listed: int
    heirs: int
    # int64, by the row of a beam update, which they carry from one phase to the next
    row_seq: int
    new_start: int
    new_capacity: int
    new_length: int
    forked_from: int
    old_start: int
    pruned_blocks: int
    dying: int
    dying_before: int
    tails: int

    counters: int
    queue: int
    tickets: int  # for each block, the last of this operation's releases
    tables: int  # two arenas: a repack moves the tables from one to the other
    num_blocks: int
    block_size: int
    num_seqs: int
    arena_size: int


@device
def ticket(stamp: int, place: int) -> int:
    """Later operations have higher tickets, so tickets never need clearing."""
    return stamp << 32 | place


# Two counts, of blank and of keyed blocks, are summed as one number.
@device
def blank_part(tallies: int) -> int:
    return tallies & 0xFFFFFFFF


@device
def keyed_part(tallies: int) -> int:
    return tallies >> 32


@device
def report(pool: Pool, status: int, detail: int) -> bool:
    """Record the verdict, on which all threads agree. It is a barrier, and true if all is well."""
    counters = view(pool.counters, int64)
    cuda.syncthreads()
    if cuda.threadIdx.x == 0:
        counters[at.STATUS], counters[at.DETAIL] = status, detail
        if status:
            counters[at.REFUSALS] += 1
    return status == 0


@device
def check_room(pool: Pool, blocks: int, table_entries: int) -> bool:
    counters = view(pool.counters, int64)
    missing = blocks - counters[at.BLANKS] - counters[at.CACHED]
    cramped = counters[at.ARENA_TOP] + table_entries > counters[at.ARENA_END]
    status = at.SHORT if missing > 0 else at.NEEDS_ARENA if cramped else 0
    return report(pool, status, missing if missing > 0 else table_entries)


@device
def take(pool: Pool, count: int, commit: bool) -> None:
    """List the head of the free order in TAKEN. With `commit`, each gets a reference and no key."""
    counters, queue = view(pool.counters, int64), view(pool.queue, int32)
    refs, taken = view(pool.refs, int32), view(pool.taken, int32)
    top, head = counters[at.BLANKS], counters[at.QUEUE_HEAD]
    tail, cached = counters[at.QUEUE_TAIL], counters[at.CACHED]
    done = blanks = min(count, top)
    i = cuda.threadIdx.x
    while i < blanks:
        block = view(pool.stack, int32)[top - 1 - i]
        taken[i] = block
        if commit:
            refs[block] = 1
        i += cuda.blockDim.x
    while done < count:
        place = head + cuda.threadIdx.x
        block = queue[place] if place < tail else at.NONE
        rank, found = block_exclusive_sum(block != at.NONE)
        if block != at.NONE and done + rank < count:
            taken[done + rank] = block
            if commit:
                refs[block], queue[place] = 1, at.NONE
                view(pool.keyed, int32)[block] = 0
        done += found
        if done < count:
            head += cuda.blockDim.x
    cuda.syncthreads()
    if cuda.threadIdx.x == 0 and commit:
        counters[at.BLANKS], counters[at.CACHED] = top - blanks, cached - (count - blanks)
        counters[at.QUEUE_HEAD], counters[at.LISTED_BLOCKS] = head, count


@device
def reference(pool: Pool, blocks: Array, count: int) -> None:
    """Add a reference to each block, which is in use or cached."""
    revived = 0
    i = cuda.threadIdx.x
    while i < count:
        if blocks[i] != at.NONE and cuda.atomic.add(view(pool.refs, int32), blocks[i], 1) == 0:
            view(pool.queue, int32)[view(pool.places, int32)[blocks[i]]] = at.NONE
            revived += 1
        i += cuda.blockDim.x
    revived = block_sum(revived)
    if cuda.threadIdx.x == 0:
        view(pool.counters, int64)[at.CACHED] -= revived


@device
def reserve_free_order(pool: Pool, dying: int) -> None:
    """Make room for dying blocks: from OLD_BLANKS in the stack, and from OLD_TAIL in the queue."""
    counters, queue = view(pool.counters, int64), view(pool.queue, int32)
    head, tail = counters[at.QUEUE_HEAD], counters[at.QUEUE_TAIL]
    if tail + keyed_part(dying) > 2 * pool.num_blocks:  # close the gaps
        kept = 0
        first = head
        while first < tail:
            block = queue[first + cuda.threadIdx.x] if first + cuda.threadIdx.x < tail else at.NONE
            rank, found = block_exclusive_sum(block != at.NONE)
            if block != at.NONE:
                queue[kept + rank], view(pool.places, int32)[block] = block, kept + rank
            kept += found
            first += cuda.blockDim.x
        head, tail = 0, kept
    cuda.syncthreads()
    if cuda.threadIdx.x == 0:
        counters[at.OLD_BLANKS], counters[at.OLD_TAIL] = counters[at.BLANKS], tail
        counters[at.BLANKS] += blank_part(dying)
        counters[at.CACHED] += keyed_part(dying)
        counters[at.QUEUE_HEAD], counters[at.QUEUE_TAIL] = head, tail + keyed_part(dying)


@device
def dies(pool: Pool, block: int, mine: int) -> int:
    """For one thread: a block's tally, if the release with this ticket is the one that frees it."""
    if block == at.NONE:
        return 0
    last = (view(pool.refs, int32)[block] == 0) & (view(pool.tickets, int64)[block] == mine)
    tally = 1 << 32 if view(pool.keyed, int32)[block] else 1
    return tally if last else 0


@device
def put_back(pool: Pool, block: int, earlier: int, walk: int, before: int) -> None:
    """For one thread: put a dying block in order. The first of a walk belongs on top of the stack.

    Its walk follows others that freed `earlier` blocks, and frees `walk`, `before` before this one.
    """
    counters = view(pool.counters, int64)
    if view(pool.keyed, int32)[block]:
        place = counters[at.OLD_TAIL] + keyed_part(earlier + before)
        view(pool.queue, int32)[place], view(pool.places, int32)[block] = block, place
    else:
        place = counters[at.OLD_BLANKS] + blank_part(earlier + walk - before) - 1
        view(pool.stack, int32)[place] = block


@device
def key(pool: Pool, blocks: Array, count: int) -> None:
    i = cuda.threadIdx.x
    while i < count:
        view(pool.keyed, int32)[blocks[i]] = 1
        i += cuda.blockDim.x


@device
def allocate(pool: Pool, count: int) -> None:
    if check_room(pool, count, 0):
        take(pool, count, True)
        i = cuda.threadIdx.x
        while i < count:
            view(pool.holds, int32)[view(pool.taken, int32)[i]] = 1
            i += cuda.blockDim.x


@device
def hold(pool: Pool, blocks: Array, count: int) -> None:
    bad = at.NONE
    i = cuda.threadIdx.x
    while i < count:
        if not view(pool.refs, int32)[blocks[i]] and not view(pool.keyed, int32)[blocks[i]]:
            bad = blocks[i]
        i += cuda.blockDim.x
    bad = block_max(bad)
    if report(pool, 0 if bad == at.NONE else at.FREE_BLOCK, bad):
        reference(pool, blocks, count)
        i = cuda.threadIdx.x
        while i < count:
            cuda.atomic.add(view(pool.holds, int32), blocks[i], 1)
            i += cuda.blockDim.x


@device
def drop(pool: Pool, blocks: Array, count: int) -> None:
    """Take a reference from each block that is not null, the last first."""
    counters = view(pool.counters, int64)
    stamp, thread, threads = counters[at.STAMP] + 1, cuda.threadIdx.x, cuda.blockDim.x
    cuda.syncthreads()
    if thread == 0:
        counters[at.STAMP] = stamp
    i = thread
    while i < count:  # i counts from the tail
        if blocks[count - 1 - i] != at.NONE:
            cuda.atomic.add(view(pool.refs, int32), blocks[count - 1 - i], -1)
            cuda.atomic.max(view(pool.tickets, int64), blocks[count - 1 - i], ticket(stamp, i))
        i += threads
    cuda.syncthreads()
    dying = done = 0
    i = thread
    while i < count:
        dying += dies(pool, blocks[count - 1 - i], ticket(stamp, i))
        i += threads
    dying = block_sum(dying)
    reserve_free_order(pool, dying)
    first = 0
    while first < count:
        i = first + thread
        mine = dies(pool, blocks[count - 1 - i], ticket(stamp, i)) if i < count else 0
        before, found = block_exclusive_sum(mine)
        if mine:
            put_back(pool, blocks[count - 1 - i], 0, dying, done + before)
        done += found
        first += threads


@device
def release_blocks(pool: Pool, blocks: Array, count: int) -> None:
    holds, bad = view(pool.holds, int32), at.NONE
    thread, threads = cuda.threadIdx.x, cuda.blockDim.x
    i = thread
    while i < count:
        if cuda.atomic.add(holds, blocks[i], -1) <= 0:
            bad = max(bad, blocks[i])
        i += threads
    bad = block_max(bad)
    if not report(pool, 0 if bad == at.NONE else at.NOT_HELD, bad):
        i = thread
        while i < count:
            cuda.atomic.add(holds, blocks[i], 1)
            i += threads
        return
    drop(pool, blocks, count)


@device
def evict(pool: Pool, victims: Array, count: int) -> None:
    """Make distinct cached blocks blank. They go to the head of the free order, the first first."""
    counters = view(pool.counters, int64)
    top = counters[at.BLANKS]
    i = cuda.threadIdx.x
    while i < count:
        view(pool.queue, int32)[view(pool.places, int32)[victims[i]]] = at.NONE
        view(pool.keyed, int32)[victims[i]] = 0
        view(pool.stack, int32)[top + count - 1 - i] = victims[i]
        i += cuda.blockDim.x
    cuda.syncthreads()
    if cuda.threadIdx.x == 0:
        counters[at.BLANKS] = top + count
        counters[at.CACHED] -= count
