"""The compiled loops over the running rows, so that Python pays nothing for each of them."""

from typing import Any

import numpy as np

from kernels_numba.cpu.jit import jit

# The scheduler's notes on each slot.
LIMIT = 0  # the length at which the sequence is finished
WIDTH = 1  # rows that move in step with this one, itself included: the beams of a group
HANDLE = 2
FIRST_NS = 3  # when the step that samples its first token ends, or -1
LAST_NS = 4  # the same for its latest token
NOTES = 5

# The lines of the batch that is being planned.
SLOTS, COUNTS, STARTS = range(3)

ENDLESS = 2**62

# These allocate nothing and take microseconds: reference counts and the GIL would cost as much.
loop = jit(_nrt=False, nogil=False)


@loop
def fill_batch(
    order: Any,
    size: int,
    budget: int,
    free: int,
    block_size: int,
    records: Any,
    notes: Any,
    batch: Any,
) -> tuple[int, int, int]:
    """Give tokens to the running rows from `size` on, until the budget or the blocks run out.

    Returns the rows now in the batch, the budget left, and for how many steps these rows can go on
    as they are: up to the first finish, 1 if any has more to prefill, 0 if the next lacks blocks.
    """
    steps = ENDLESS
    while size < len(order):
        slot = order[size]
        width, computed, length = notes[slot, WIDTH], records[slot].computed, records[slot].length
        count = min(length - computed, budget // width)
        if count == 0:
            return size, 0, 1
        blocks = (computed + block_size - 1) // block_size
        free -= width * ((computed + count + block_size - 1) // block_size - blocks)
        if free < 0:
            return size, budget, 0
        for row in range(size, size + width):
            batch[SLOTS, row], batch[COUNTS, row], batch[STARTS, row] = order[row], count, computed
        steps = min(steps, notes[slot, LIMIT] - length if computed + count == length else 1)
        size += width
        budget -= width * count
    return size, budget, steps


@loop
def log_span(
    log: Any,
    at: int,
    facts: tuple[int, int, int, int, int, int, int],
    columns: Any,
    counts: Any,
    tokens: Any,
    ends: Any,
    usage: Any,
    records: Any,
    notes: Any,
    done: Any,
) -> int:
    """Write a row of `STEP_COLUMNS` for each step, and list the columns that finished or failed."""
    start_ns, running, waiting, shared, preemptions, beams, beam_hash = facts
    batch_tokens = 0
    for count in counts:
        batch_tokens += count
    steps = len(tokens)
    for step in range(steps):
        sampled, mixed = beams, np.uint64(beam_hash)
        for column in range(len(columns)):
            token = tokens[step, column]
            if token >= 0:
                sampled += 1
                h = np.uint64(notes[columns[column], HANDLE] << 32 | token)
                h = (h ^ (h >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
                mixed += (h ^ (h >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
        row = log[at + step]
        row[0], row[1], row[2] = start_ns, ends[step], batch_tokens
        row[3], row[4] = running, waiting
        row[5], row[6], row[7], row[8] = usage[step, 0], usage[step, 1], usage[step, 2], shared
        row[9], row[10], row[11] = preemptions, sampled, np.int64(mixed >> np.uint64(1))
        start_ns, batch_tokens, preemptions = ends[step], len(counts), 0

    finished = 0
    for column in range(len(columns)):
        slot, last = columns[column], tokens[steps - 1, column]
        if tokens[0, column] >= 0 and notes[slot, FIRST_NS] < 0:
            notes[slot, FIRST_NS] = ends[0]
        if last >= 0:
            notes[slot, LAST_NS] = ends[steps - 1]
        if last == -1 or records[slot].length >= notes[slot, LIMIT]:
            done[finished] = column
            finished += 1
    return finished
