"""The host's share of a plan on every back end: from the slots' states to rows, and tokens back.

`history` and `lists` are the data of token stores, each followed by its extents.
"""

from typing import Any

import numpy as np
from numpy import int64, uint64

from kernels_numba import batch_layout as at
from kernels_numba.cpu.jit import jit
from kernels_numba.cpu.model import hash_tokens
from kernels_numba.cpu.stops import finish_reason, is_accepted
from kernels_numba.cpu.weights import small_helper

# These allocate nothing and take microseconds: reference counts and the GIL would cost as much.
loop = jit(_nrt=False, nogil=False)

# The bits of `mode`.
WITH_KV = 1
OWN_POSITIONS = 2  # with drafts in flight, a plan's positions may be too high


@loop
def stage_rows(
    slots: Any,
    computed: Any,
    counts: Any,
    drafts: Any,
    states: Any,
    history: Any,
    extents: Any,
    rows: Any,
    chunks: Any,
    lines: int,
    mode: int,
) -> tuple[int, int, int]:
    """Fill `rows`, and `chunks` with the tokens of the rows that have several.

    Returns the batch's flags or a status, the words of `chunks` or a bad row, and the most top
    logprobs that a row asks for.
    """
    used = 0
    for i, slot in enumerate(slots):
        start = min(computed[i], states[slot].computed) if mode & OWN_POSITIONS else computed[i]
        extra = drafts[i] if len(drafts) else 0
        count, known = counts[i] - extra, extents[at.LENGTH, slot]
        if start < 0 or count < 1 or start + count > known or (extra and start + count < known):
            return at.BAD_ROW, i, 0
        if known + lines > extents[at.CAPACITY, slot]:
            return at.NEEDS_HISTORY, 0, 0
        used += count if count > 1 and mode & WITH_KV else 0
    if used > len(chunks):
        return at.NEEDS_CHUNKS, used, 0

    flags = used = top = 0
    for i, slot in enumerate(slots):
        state, tokens = states[slot], history[extents[at.START, slot] :]
        start = min(computed[i], state.computed) if mode & OWN_POSITIONS else computed[i]
        if mode & WITH_KV:
            if start < state.hashed:
                state.prefix, state.hashed = 0, 0
            state.prefix = np.add(state.prefix, hash_tokens(tokens, state.hashed, start))
            state.hashed = start
        state.finish = at.RUNNING  # a step in flight may follow its end
        rows[i] = state
        row = rows[i]
        row.drafts = drafts[i] if len(drafts) else 0
        row.count, row.offset, row.length = counts[i] - row.drafts, used, extents[at.LENGTH, slot]
        row.computed = row.first_query = start
        row.token, row.position = tokens[start + row.count - 1], row.length - row.prompt_len
        row.unverified |= start != state.computed
        if start + row.count < row.length:
            row.sampled_by, flags = at.NOT_SAMPLED, flags | at.PREFILLING
        elif row.sampled_by == at.IN_KERNEL:
            flags |= row.needs | at.FIRST_VARIANT << row.variant
        else:
            flags |= row.needs & at.LOGPROBS | at.HOST_SAMPLING
        flags |= at.VERIFICATION if row.unverified else 0
        top = max(top, row.top_logprobs)
        state.computed, state.unverified = start + row.count, 0
        if row.count > 1 and mode & WITH_KV:
            chunk, source = chunks[used:], tokens[start:]  # slices spare the index checks
            for j in range(row.count):
                chunk[j] = source[j]
            used += row.count
    return flags, used, top


@loop
def commit_tokens(
    slots: Any,
    states: Any,
    history: Any,
    extents: Any,
    lists: Any,
    list_extents: Any,
    sampled: Any,
    places: int,
    finish: Any,
) -> tuple[int, bool]:
    """Append `sampled[line, column]` to the slots, up to the first step that ends one of them.

    Fills `finish`, and blanks what follows an end. Returns the steps taken, and whether any ended.
    """
    lines = len(sampled)
    for column, slot in enumerate(slots):
        state, tokens = states[slot], history[extents[at.START, slot] :]
        words = lists[list_extents[at.START, slot] :]
        length, reason, line = extents[at.LENGTH, slot], at.RUNNING, 0
        while line < lines and not reason:
            token, line = sampled[line, column], line + 1
            if token != at.NO_TOKEN:
                # A step in flight may follow a failure, and needs some token to go on from.
                tokens[length], length = max(token, 0), length + 1
                failed = token == at.FAILED
                reason = (
                    at.FINISHED_ERROR if failed else finish_reason(state, words, tokens, length)
                )
        state.finish, state.length = reason, length
        if reason:
            lines = (line + places - 1) // places * places
            for later in range(line, lines):
                sampled[later, column] = at.NO_TOKEN
        finish[column] = line  # for now, the lines that it has taken

    ended = False
    for column, slot in enumerate(slots):
        state = states[slot]
        for line in range(lines, finish[column]):  # a later column ended sooner
            state.length -= sampled[line, column] != at.NO_TOKEN
            state.finish = at.RUNNING
        if state.length > extents[at.LENGTH, slot]:
            extents[at.LENGTH, slot], state.computed = state.length, state.length - 1
        finish[column] = state.finish
        ended |= state.finish != at.RUNNING
    return lines // places, ended


@small_helper
def _stand_in_token(seed: Any, position: int, vocab: int) -> Any:
    """What the `lengths` model emits: SplitMix64's output, scaled to the vocabulary."""
    h = uint64(seed) + uint64(position + 1) * uint64(0x9E3779B97F4A7C15)
    h = (h ^ (h >> uint64(30))) * uint64(0xBF58476D1CE4E5B9)
    h = (h ^ (h >> uint64(27))) * uint64(0x94D049BB133111EB)
    return int64(((h >> uint64(32)) * uint64(vocab)) >> uint64(32))


@loop
def run_plain_lengths(
    slots: Any,
    computed: Any,
    counts: Any,
    states: Any,
    history: Any,
    extents: Any,
    vocab: int,
    out: Any,
    finish: Any,
) -> bool:
    """A whole plan of the `lengths` model, or False at once if a row needs more than a length."""
    steps = len(out)
    for i, slot in enumerate(slots):
        state, known, end = states[slot], extents[at.LENGTH, slot], computed[i] + counts[i]
        plain = state.sampled_by == at.IN_KERNEL and state.needs == 0 and counts[i] > 0
        fits = known + steps <= min(extents[at.CAPACITY, slot], state.max_len)
        if not (plain and fits and (end == known or (end < known and steps == 1))):
            return False
    for i, slot in enumerate(slots):
        state, known = states[slot], extents[at.LENGTH, slot]
        state.computed, finish[i] = computed[i] + counts[i] + steps - 1, at.RUNNING
        if computed[i] + counts[i] < known:
            out[0, i] = at.NO_TOKEN
            continue
        tokens, position = history[extents[at.START, slot] + known :], known - state.prompt_len
        for step in range(steps):
            out[step, i] = tokens[step] = _stand_in_token(state.seed, position + step, vocab)
        extents[at.LENGTH, slot] += steps
        if known + steps == state.max_len:
            finish[i] = at.FINISHED_LENGTH
    return True


@loop
def run_lengths(rows: Any, drafts: Any, places: int, vocab: int, out: Any) -> None:
    """Fill `out[line, row]` with the `lengths` model's tokens: a hash of the seed and position."""
    for i in range(out.shape[1]):
        row, position, active = rows[i], rows[i].position, True
        for line in range(len(out)):
            token = at.NO_TOKEN
            if row.sampled_by == at.IN_KERNEL and (active or line % places == 0):
                token = at.FAILED if row.poisoned else _stand_in_token(row.seed, position, vocab)
                position, active = position + 1, places == 1 or is_accepted(drafts[line, i], token)
            out[line, i] = token
