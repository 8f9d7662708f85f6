"""The compiled loops over the running rows, so that Python pays nothing for each of them."""

from typing import Any

from kernels_numba.cpu.jit import jit
from testbed.core.plan import NO_TOKEN
from testbed.core.token_store import CAPACITY, LENGTH, START

# The state of each slot, besides its tokens.
COMPUTED = 0  # tokens that have been scheduled, those in flight included
PENDING = 1  # tokens that steps in flight will sample: vLLM's output placeholders
LIMIT = 2  # the length at which the sequence is finished
WIDTH = 3  # rows that move in step with this one, itself included: the beams of a group
HANDLE = 4  # -1 in a free slot
# 1 if its next step can be planned before its token is known. Not so before a fork or a handoff,
# or for a beam or an embedding.
RUNS_AHEAD = 5
DRAFTS = 6  # for its next step
PROMPT_LEN, SEED = 7, 8  # which decide the seeded proposer's drafts
FIELDS = 9

# The lines of a batch.
SLOTS, COUNTS, STARTS = range(3)

ENDLESS = 2**62
NEEDS_ROOM = -1

# These allocate nothing and take microseconds: reference counts and the GIL would cost as much.
loop = jit(_nrt=False, nogil=False)


@loop
def fill_batch(
    limits: Any,
    order: Any,
    state: Any,
    known: Any,
    batch: Any,
    handles: Any,
    at: int,
    size: int,
    budget: int,
    first_budget: int,
    used_blocks: int,
) -> tuple[int, int, int, int]:
    """Give tokens to the running slots from `order[at]` on, until the budget or the blocks run out.

    The first gets at most `first_budget`. Returns the next place in `order`, the rows now in the
    batch, the budget left, and for how many steps these rows can go on as they are: up to the first
    finish, 1 if any has more to prefill or sits out, 0 if the next lacks blocks.
    """
    num_blocks, groups, block_size, max_model_len = limits[0], limits[1], limits[2], limits[3]
    free = (num_blocks - used_blocks) // groups
    steps, allowed = ENDLESS, min(budget, first_budget)
    while at < len(order):
        slot = order[at]
        width, computed = state[slot, WIDTH], state[slot, COMPUTED]
        length = known[slot] + state[slot, PENDING]
        surely = known[slot] + min(state[slot, PENDING], 1)  # if all drafts in flight are rejected
        if length <= computed or surely >= state[slot, LIMIT] or length >= max_model_len:
            # It waits for a step in flight.
            at, steps, allowed = at + width, 1, budget
            continue
        drafts = min(state[slot, DRAFTS], max_model_len - 1 - length)
        count = min(length + drafts - computed, allowed // width)
        if count == 0:
            return len(order), size, 0, 1
        blocks = (computed + block_size - 1) // block_size
        free -= width * ((computed + count + block_size - 1) // block_size - blocks)
        if free < 0:
            return at, size, budget, 0
        for beam in range(width):
            row = size + beam
            batch[SLOTS, row], handles[row] = order[at + beam], state[slot, HANDLE]
            batch[COUNTS, row], batch[STARTS, row] = count, computed
        goes_on = computed + count >= length and state[slot, RUNS_AHEAD]
        steps = min(steps, state[slot, LIMIT] - surely if goes_on else 1)
        at += width
        size += width
        budget = allowed = budget - width * count
    return at, size, budget, steps


@loop
def _append(data: Any, extents: Any, slot: int, tokens: Any, column: int) -> None:
    end = first = extents[START, slot] + extents[LENGTH, slot]
    for line in range(len(tokens)):
        if tokens[line, column] >= 0:
            data[end] = tokens[line, column]
            end += 1
    extents[LENGTH, slot] += end - first


@loop
def _has_room(extents: Any, slots: Any, lines: int) -> bool:
    for slot in slots:  # noqa: SIM110
        if extents[LENGTH, slot] + lines > extents[CAPACITY, slot]:
            return False
    return True


@loop
def launch(
    slots: Any,
    counts: Any,
    steps: int,
    ended: int,
    tokens: Any,
    state: Any,
    data: Any,
    extents: Any,
) -> int:
    """Count a span's steps as scheduled, and take the tokens of the first `ended`."""
    lines = ended * (len(tokens) // steps)
    if lines and not _has_room(extents, slots, lines):
        return NEEDS_ROOM
    for row, slot in enumerate(slots):
        samples = (
            state[slot, COMPUTED] + counts[row] >= extents[LENGTH, slot] + state[slot, PENDING]
        )
        state[slot, COMPUTED] += counts[row] + steps - 1
        if samples and state[slot, RUNS_AHEAD]:
            state[slot, PENDING] += steps - ended
        _append(data, extents, slot, tokens[:lines], row)
    return 0


@loop
def take_step(
    slots: Any,
    handles: Any,
    tokens: Any,
    steps: int,
    finish: Any,
    state: Any,
    data: Any,
    extents: Any,
    noted: Any,
) -> int:
    """Take the last step's tokens. List in `noted` the columns that end or have lost their slot."""
    tokens = tokens[len(tokens) - len(tokens) // steps :]
    if not _has_room(extents, slots, len(tokens)):
        return NEEDS_ROOM
    count = 0
    for column, slot in enumerate(slots):
        stale = state[slot, HANDLE] != handles[column]
        if not stale and tokens[0, column] != NO_TOKEN:
            _append(data, extents, slot, tokens, column)
            state[slot, PENDING] = max(state[slot, PENDING] - 1, 0)
        if stale or finish[column] or extents[LENGTH, slot] >= state[slot, LIMIT]:
            noted[count] = column
            count += 1
    return count
