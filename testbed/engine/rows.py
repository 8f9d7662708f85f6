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


@jit
def fill_batch(
    order: Any,
    size: int,
    budget: int,
    free: int,
    block_size: int,
    records: Any,
    notes: Any,
    slots: Any,
    counts: Any,
) -> tuple[int, int, bool]:
    """Give tokens to the running rows from `size` on, until the budget or the blocks run out.

    Returns the rows now in the batch, the budget left, and whether the next row lacks blocks.
    """
    while size < len(order):
        slot = order[size]
        width, computed = notes[slot, WIDTH], records[slot].computed
        count = min(records[slot].length - computed, budget // width)
        if count == 0:
            return size, 0, False
        last_block = (computed + block_size - 1) // block_size
        free -= width * ((computed + count + block_size - 1) // block_size - last_block)
        if free < 0:
            return size, budget, True
        for row in range(size, size + width):
            slots[row], counts[row] = order[row], count
        size += width
        budget -= width * count
    return size, budget, False


@jit
def steps_to_first_finish(
    slots: Any, counts: Any, records: Any, notes: Any, most: int, starts: Any
) -> int:
    """How many steps the batch can stay as it is. Also writes where each row starts."""
    for row in range(len(slots)):
        record = records[slots[row]]
        starts[row] = record.computed
        if record.computed + counts[row] < record.length:
            most = 1
        most = min(most, notes[slots[row], LIMIT] - record.length)
    return max(most, 1)


@jit
def log_span(
    log: Any,
    at: int,
    facts: tuple[int, int, int, int, int, int],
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
    start_ns, running, waiting, shared, preemptions, beam_hash = facts
    batch_tokens = 0
    for count in counts:
        batch_tokens += count
    steps = len(tokens)
    for step in range(steps):
        sampled, mixed = 0, np.uint64(beam_hash)
        for column in range(len(columns)):
            token = tokens[step, column]
            if token >= 0:
                sampled += 1
                h = np.uint64(notes[columns[column], HANDLE] << 32 | token)
                h = (h ^ (h >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
                mixed += (h ^ (h >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
        row = log[at + step]
        row[0], row[1], row[2], row[3], row[4] = (
            start_ns,
            ends[step],
            batch_tokens,
            running,
            waiting,
        )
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
