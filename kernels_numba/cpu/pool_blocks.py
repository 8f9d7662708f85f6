"""Refcounts and the free order: the operations on lists of blocks."""

import numpy as np

from kernels_numba.cpu.pool_state import Array, State, fail, helper, kernel, state_of
from kernels_numba.cpu.prefix import forget, prefetch_entry
from kernels_numba.pool_layout import (
    BLANKS,
    CACHED,
    FREE_BLOCK,
    HOLDS,
    KEYED,
    NAMED_VICTIMS,
    NEEDS_VICTIMS,
    NONE,
    NOT_HELD,
    PLACE,
    QUEUE_HEAD,
    QUEUE_TAIL,
    REFS,
    SHARED,
    SHORT,
    STACK,
    UNKNOWN_BLOCK,
)


@helper
def check_room(counters: Array, count: int) -> int:
    """0 if `take` may hand out `count` blocks."""
    victims = count - counters[BLANKS]
    if victims > counters[CACHED]:
        return fail(counters, SHORT, victims - counters[CACHED])
    if victims > 0 and counters[NAMED_VICTIMS]:
        return fail(counters, NEEDS_VICTIMS, victims)
    return 0


@helper
def peek(pool: State, out: Array) -> None:
    """Fill `out` with the blocks that `take` would give."""
    top, head = pool.counters[BLANKS], pool.counters[QUEUE_HEAD]
    for i in range(len(out)):
        if i < top:
            out[i] = pool.blocks[STACK, top - 1 - i]
            continue
        while pool.queue[head] == NONE:
            head += 1
        out[i] = pool.queue[head]
        head += 1


@helper
def take(pool: State, out: Array) -> None:
    """Fill `out` from the head of the free order. Each block gets one reference and no key."""
    counters, refs, stack = pool.counters, pool.blocks[REFS], pool.blocks[STACK]
    top, head = counters[BLANKS], counters[QUEUE_HEAD]
    blanks = min(len(out), top)
    for i in range(blanks):
        out[i] = block = stack[np.uint32(top - 1 - i)]
        refs[np.uint32(block)] = 1
    for i in range(blanks, len(out)):
        while pool.queue[head] == NONE:
            head += 1
        out[i] = block = pool.queue[head]
        head += 1
        prefetch_entry(pool, np.int64(block))
    for block in out[blanks:]:
        refs[block], pool.blocks[KEYED, block] = 1, 0
        forget(pool.entries, pool.buckets, np.int64(block))
    counters[BLANKS], counters[QUEUE_HEAD] = top - blanks, head
    counters[CACHED] -= len(out) - blanks


@helper
def reference(pool: State, blocks: Array) -> None:
    """Add a reference to each block, which is in use or cached."""
    refs = pool.blocks[REFS]
    for block in blocks:
        if block == NONE:
            continue
        if refs[block] == 0:
            pool.queue[pool.blocks[PLACE, block]] = NONE
            pool.counters[CACHED] -= 1
        pool.counters[SHARED] += refs[block] == 1
        refs[block] += 1


@helper
def _close_gaps(counters: Array, queue: Array, place: Array) -> None:
    tail = 0
    for block in queue[counters[QUEUE_HEAD] : counters[QUEUE_TAIL]]:
        if block != NONE:
            queue[tail], place[block] = block, tail
            tail += 1
    counters[QUEUE_HEAD], counters[QUEUE_TAIL] = 0, tail


@helper
def drop(pool: State, blocks: Array) -> None:
    """Take a reference from each block, last first, and put those that had no other in order."""
    counters, queue, refs, stack = pool.counters, pool.queue, pool.blocks[REFS], pool.blocks[STACK]
    keyed, place = pool.blocks[KEYED], pool.blocks[PLACE]
    if counters[QUEUE_TAIL] + min(len(blocks), len(refs)) > len(queue):
        _close_gaps(counters, queue, place)
    bottom = top = counters[BLANKS]
    tail, unshared = counters[QUEUE_TAIL], 0
    for i in range(len(blocks)):
        block = np.uint32(blocks[np.uint64(len(blocks) - 1 - i)])
        if np.int32(block) == NONE:
            continue
        refs[block] -= 1
        if refs[block] == 0:
            if keyed[block]:
                queue[tail], place[block] = block, tail
                tail += 1
            else:
                stack[np.uint32(top)] = block
                top += 1
        else:
            unshared += refs[block] == 1
    for i in range((top - bottom) // 2):  # the first of the walk belongs on top
        low, high = np.uint32(bottom + i), np.uint32(top - 1 - i)
        stack[low], stack[high] = stack[high], stack[low]
    counters[SHARED] -= unshared
    counters[CACHED] += tail - counters[QUEUE_TAIL]
    counters[BLANKS], counters[QUEUE_TAIL] = top, tail


@helper
def _check_ids(counters: Array, blocks: Array, limit: int) -> int:
    highest = np.uint32(0)
    for i in range(len(blocks)):  # a negative id wraps; with no early exit this is vectorised
        highest = max(highest, np.uint32(blocks[i]))
    if highest >= limit:
        return fail(counters, UNKNOWN_BLOCK, np.int32(highest))
    return 0


@kernel
def allocate(handle: Array, out: Array) -> int:
    """Fill `out` with blocks that belong to no sequence, each with one hold."""
    pool = state_of(handle)
    status = check_room(pool.counters, len(out))
    if status:
        return status
    take(pool, out)
    holds = pool.blocks[HOLDS]
    for i in range(len(out)):
        holds[np.uint32(out[i])] = 1
    return 0


@kernel
def hold(handle: Array, blocks: Array) -> int:
    pool = state_of(handle)
    status = _check_ids(pool.counters, blocks, pool.blocks.shape[1])
    if status:
        return status
    for block in blocks:
        if pool.blocks[REFS, block] == 0 and not pool.blocks[KEYED, block]:
            return fail(pool.counters, FREE_BLOCK, block)
    reference(pool, blocks)
    for block in blocks:
        pool.blocks[HOLDS, block] += 1
    return 0


@kernel
def release_blocks(handle: Array, blocks: Array) -> int:
    pool = state_of(handle)
    holds = pool.blocks[HOLDS]
    status = _check_ids(pool.counters, blocks, len(holds))
    if status:
        return status
    for i in range(len(blocks)):
        block = np.uint32(blocks[i])
        if holds[block] == 0:
            for earlier in blocks[:i]:
                holds[earlier] += 1
            return fail(pool.counters, NOT_HELD, blocks[i])
        holds[block] -= 1
    drop(pool, blocks)
    return 0


@kernel
def evict(handle: Array, victims: Array) -> None:
    """Make distinct cached blocks blank. They go to the head of the free order, the first first."""
    pool = state_of(handle)
    reference(pool, victims)
    for block in victims:
        pool.blocks[KEYED, block] = 0
        forget(pool.entries, pool.buckets, np.int64(block))
    for i in range(len(victims) - 1, -1, -1):
        pool.blocks[REFS, victims[i]] = 0
        pool.blocks[STACK, pool.counters[BLANKS]] = victims[i]
        pool.counters[BLANKS] += 1
