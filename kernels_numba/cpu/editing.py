"""A float32 working copy of a row, and the edits that come before temperature."""

from typing import Any, NamedTuple

import numpy as np

from kernels_numba.cpu.lanes import (
    WIDE,
    WIDTH,
    advance,
    lane_numbers,
    load,
    load_wide,
    pointer,
    prefetch,
    quarters,
    reinterpret,
    repeat,
    store,
    to_int32,
    where,
)
from kernels_numba.cpu.scanning import AHEAD, Row
from kernels_numba.cpu.weights import MASKED, flush, flush_lanes, helper, small_helper

FLOAT32, FLOAT16, BFLOAT16 = range(3)


class EditLists(NamedTuple):
    """C-contiguous matrices, with one line an output row. One that is not in use has no columns."""

    bias_tokens: np.ndarray
    bias_values: np.ndarray
    history: np.ndarray
    end_tokens: np.ndarray
    bad_words: np.ndarray
    allowed_bitmask: np.ndarray  # one line a place


@small_helper
def _widen(halves: Any, dtype: int) -> Any:
    """float32 lanes from int32 lanes that hold 16-bit floats."""
    if dtype == BFLOAT16:
        return reinterpret(halves << 16, np.float32)
    # In integers, since not every processor has the conversion, and subnormal operands are slow.
    size = halves & 0x7FFF
    moved = (size << 13) + where(size >= 0x7C00, 224 << 23, 112 << 23)
    small = reinterpret(moved + (1 << 23), np.float32) - 2.0**-14
    value = where(size < 0x400, small, reinterpret(moved, np.float32))
    return reinterpret(reinterpret(value, np.int32) | (halves & 0x8000) << 16, np.float32)


@small_helper
def _store_allowed(logits: Any, start: int, x: Any, word: int) -> None:
    """Store a wide vector, with a ban on each lane whose bit is not set."""
    bits, words = 1 << lane_numbers(), repeat(np.int32(word))
    for i, part in enumerate(quarters(x)):
        bans = where((words & bits << WIDTH * i) == 0, repeat(MASKED), 0)
        store(logits, start + WIDTH * i, part + bans)


@small_helper
def _store_row(logits: Any, start: int, x: Any, words: np.ndarray) -> None:
    if len(words):
        _store_allowed(logits, start, x, words[start // WIDE])
    else:
        store(logits, start, x)


@helper
def copy_row(
    row: Row, address: int, stride: int, dtype: int, from_probs: bool, words: np.ndarray
) -> None:
    """Fill `row` from the items at `address`, which are `stride` items apart, under the bitmask
    `words` if that is not empty. The last vector may reach past the row, where there is room."""
    floats, halves = pointer(address, np.float32), pointer(address, np.uint16)
    whole = row.vocab // WIDE * WIDE if stride == 1 else 0
    if dtype == FLOAT32:
        for i in range(0, whole, WIDE):
            prefetch(floats, i + AHEAD)
            prefetch(floats, i + AHEAD + WIDE // 2)
            _store_row(row.logits, i, load_wide(floats, i), words)
        for i in range(whole, row.vocab):
            row.logits[i] = floats[i * stride]
    else:
        for i in range(0, whole, WIDE):
            prefetch(halves, i + 2 * AHEAD)
            _store_row(row.logits, i, _widen(to_int32(load_wide(halves, i)), dtype), words)
        for i in range(whole, row.vocab):  # the bits first, and then their values
            row.logits[i] = reinterpret(np.int32(halves[i * stride]), np.float32)
    for i in range(whole, row.vocab, WIDE):
        x = load_wide(row.logits, i)
        x = x if dtype == FLOAT32 else _widen(reinterpret(x, np.int32), dtype)
        _store_row(row.logits, i, x, words)
    for i in range(0, row.vocab if from_probs else 0, WIDE):
        x = flush_lanes(load_wide(row.logits, i))
        store(row.logits, i, where(x == 0, MASKED, where(x > 0, x, np.nan)))


@small_helper
def _is_penalised(settings: Any) -> bool:
    return (
        (settings.repetition_penalty != 1)
        | (settings.presence_penalty != 0)
        | (settings.frequency_penalty != 0)
    )


@small_helper
def penalised_lanes(x: Any, times: Any, repetition: Any, frequency: Any, presence: Any) -> Any:
    x = flush_lanes(x)
    x = flush_lanes(where(x > 0, x / repetition, x * repetition))
    less = flush_lanes(x - flush_lanes(times * flush(frequency))) - flush(presence)
    return where(times > 0, less, x)


@helper
def _penalise(
    logits: Any, counts: Any, room: np.ndarray, history: np.ndarray, settings: Any
) -> None:
    """Every logit is read before any is written, so a repeated token just gets one value twice.
    A token of the prompt that was also generated gets its last value from the later place."""
    n, prompt, tokens = len(history), settings.prompt_len, pointer(history.ctypes.data, np.int32)
    values = pointer(room.ctypes.data, np.float32)
    times = advance(values, n + WIDTH)
    for i in range(n):
        values[i], times[i] = logits[tokens[i]], i >= prompt
    if settings.frequency_penalty != 0:
        for i in range(prompt, n):
            counts[tokens[i]] = 0
        for i in range(prompt, n):
            counts[tokens[i]] += 1
        for i in range(prompt, n):
            times[i] = counts[tokens[i]]
    penalties = settings.repetition_penalty, settings.frequency_penalty, settings.presence_penalty
    for i in range(0, n, WIDTH):
        store(values, i, penalised_lanes(load(values, i), load(times, i), *penalties))
    for i in range(n):
        logits[tokens[i]] = values[i]


@helper
def ban_repeats(logits: Any, history: np.ndarray, size: int) -> None:
    """Ban each token that would complete an n-gram that the history holds already."""
    tail = len(history) - size + 1
    for start in range(tail):
        matched = 0
        while matched < size - 1 and history[start + matched] == history[tail + matched]:
            matched += 1
        if matched == size - 1:
            logits[history[start + matched]] += MASKED


@helper
def _ban_words(logits: Any, history: np.ndarray, words: np.ndarray) -> None:
    """Ban the last token of each word whose other tokens end the history."""
    for last in range(len(words)):
        if words[last] >= 0 and (last + 1 == len(words) or words[last + 1] < 0):
            i, j = last - 1, len(history) - 1
            while i >= 0 and j >= 0 and words[i] == history[j]:
                i, j = i - 1, j - 1
            if i < 0 or words[i] < 0:
                logits[words[last]] += MASKED


@helper
def apply_mask(logits: Any, words: np.ndarray, vocab: int) -> None:
    """`logits` is a pointer."""
    whole = min(len(words), vocab // 32)
    for i in range(whole):
        if words[i] != -1:
            _store_allowed(logits, 32 * i, load_wide(logits, 32 * i), words[i])
    for token in range(32 * whole, min(32 * len(words), vocab)):
        logits[token] += np.float32(0) if words[whole] >> token % 32 & 1 else MASKED


@helper
def _any_listed(tokens: np.ndarray) -> Any:
    """Whether a list holds more than -1, which is padding and a word that allows everything."""
    listed = np.int32(-1)
    for i in range(len(tokens)):
        listed = np.int32(listed & tokens[i])
    return listed != -1


@helper
def is_edited(lists: EditLists, line: int, words: np.ndarray, settings: Any) -> bool:
    """Whether a row asks for any edit. One that does not can be read where it lies."""
    return (
        changes_values(lists, line, settings)
        or settings.no_repeat_ngram_size != 0
        or settings.history_len - settings.prompt_len < settings.min_tokens
        or _any_listed(lists.bad_words[line])
        or _any_listed(words)
    )


@helper
def changes_values(lists: EditLists, line: int, settings: Any) -> bool:
    """Whether a row has edits other than bans. They may overflow, so bans must come after them."""
    return _is_penalised(settings) or _any_listed(lists.bias_tokens[line])


@helper
def apply_edits(
    row: Row, counts: Any, room: np.ndarray, lists: EditLists, line: int, settings: Any
) -> None:
    """Make all edits but the bitmask in a working copy. `counts` has room for one int32 a token,
    and `room` for two a token of the history and two vectors more."""
    logits = row.logits
    for i, token in enumerate(lists.bias_tokens[line]):
        if token >= 0:
            logits[token] = flush(logits[token]) + flush(lists.bias_values[line, i])
    history = lists.history[line][: settings.history_len]
    if _is_penalised(settings):
        _penalise(logits, counts, room, history, settings)
    if settings.no_repeat_ngram_size:
        ban_repeats(logits, history, settings.no_repeat_ngram_size)
    if settings.history_len - settings.prompt_len < settings.min_tokens:
        for token in lists.end_tokens[line]:
            if token >= 0:
                logits[token] += MASKED
    _ban_words(logits, history, lists.bad_words[line])
