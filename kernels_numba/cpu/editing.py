"""A float32 working copy of a row, and the edits that come before temperature."""

from typing import Any, NamedTuple

import numpy as np

from kernels_numba.cpu.lanes import (
    WIDE,
    WIDTH,
    choose,
    lane_numbers,
    load,
    load_wide,
    pointer,
    prefetch,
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


@helper
def copy_row(row: Row, address: int, stride: int, dtype: int, from_probs: bool) -> None:
    """Fill `row` from the items at `address`, which are `stride` items apart."""
    floats, halves = pointer(address, np.float32), pointer(address, np.uint16)
    whole = row.vocab // WIDE * WIDE if stride == 1 else 0
    if dtype == FLOAT32:
        for i in range(0, whole, WIDE):
            prefetch(floats, i + AHEAD)
            prefetch(floats, i + AHEAD + WIDE // 2)
            store(row.logits, i, load_wide(floats, i))
        for i in range(whole, row.vocab):
            row.logits[i] = floats[i * stride]
    else:
        for i in range(0, whole, WIDE):
            prefetch(halves, i + 2 * AHEAD)
            store(row.logits, i, _widen(to_int32(load_wide(halves, i)), dtype))
        for i in range(whole, row.vocab):  # the bits first, and then their values
            row.logits[i] = reinterpret(np.int32(halves[i * stride]), np.float32)
        for i in range(whole, row.vocab, WIDE):
            store(row.logits, i, _widen(reinterpret(load_wide(row.logits, i), np.int32), dtype))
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
def penalised(logit: Any, times: int, repetition: Any, frequency: Any, presence: Any) -> Any:
    """The logit of a token of the history, which was generated so many times."""
    x = flush(logit)
    x = flush(choose(x > 0, x / repetition, x * repetition))
    less = flush(x - flush(flush(frequency) * np.float32(np.int32(times)))) - flush(presence)
    return choose(times > 0, less, x)


@helper
def _penalise(logits: Any, marks: Any, history: np.ndarray, settings: Any) -> None:
    """Penalise each token of the history once. A mark is 1 + the times that it was generated."""
    for token in history:
        marks[token] = 1
    for token in history[settings.prompt_len :]:
        marks[token] += 1
    penalties = settings.repetition_penalty, settings.frequency_penalty, settings.presence_penalty
    for token in history:  # without branches, which a history would make unpredictable
        x, mark = logits[token], marks[token]
        logits[token], marks[token] = choose(mark > 0, penalised(x, mark - 1, *penalties), x), 0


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
    bits, whole = 1 << lane_numbers(), min(len(words), vocab // 32)
    for i in range(whole):
        if words[i] != -1:
            for at in range(0, 32, WIDTH):
                bans = where((repeat(np.int32(words[i])) & bits << at) == 0, repeat(MASKED), 0)
                store(logits, 32 * i + at, load(logits, 32 * i + at) + bans)
    for token in range(32 * whole, min(32 * len(words), vocab)):
        logits[token] += np.float32(0) if words[whole] >> token % 32 & 1 else MASKED


@helper
def is_edited(lists: EditLists, line: int, mask_line: int, settings: Any) -> bool:
    """Whether a row asks for any edit. One that does not can be read where it lies."""
    allowed = listed = np.int32(-1)
    for word in lists.allowed_bitmask[mask_line]:
        allowed = np.int32(allowed & word)
    for token in lists.bias_tokens[line]:
        listed = np.int32(listed & token)
    for token in lists.bad_words[line]:
        listed = np.int32(listed & token)
    return (
        (allowed != -1)
        | (listed >= 0)
        | _is_penalised(settings)
        | (settings.no_repeat_ngram_size != 0)
        | (settings.history_len - settings.prompt_len < settings.min_tokens)
    )


@helper
def apply_edits(
    row: Row, marks: Any, lists: EditLists, line: int, mask_line: int, settings: Any
) -> None:
    """Edit a working copy. `marks` is room for one int32 a token."""
    logits = row.logits
    for i, token in enumerate(lists.bias_tokens[line]):
        if token >= 0:
            logits[token] = flush(logits[token]) + flush(lists.bias_values[line, i])
    history = lists.history[line][: settings.history_len]
    if _is_penalised(settings):
        _penalise(logits, marks, history, settings)
    if settings.no_repeat_ngram_size:
        ban_repeats(logits, history, settings.no_repeat_ngram_size)
    if settings.history_len - settings.prompt_len < settings.min_tokens:
        for token in lists.end_tokens[line]:
            if token >= 0:
                logits[token] += MASKED
    _ban_words(logits, history, lists.bad_words[line])
    apply_mask(logits, lists.allowed_bitmask[mask_line], row.vocab)
