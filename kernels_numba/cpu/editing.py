"""A float32 working copy of a row, and the edits that come before temperature."""

from typing import Any, NamedTuple

import numpy as np

from kernels_numba.cpu.lanes import pointer, reinterpret
from kernels_numba.cpu.scanning import Row
from kernels_numba.cpu.weights import MASKED, flush, helper, small_helper

FLOAT32, FLOAT16, BFLOAT16 = range(3)


class EditLists(NamedTuple):
    """C-contiguous matrices, with one line an output row. One that is not in use has no columns."""

    bias_tokens: np.ndarray
    bias_values: np.ndarray
    history: np.ndarray
    end_tokens: np.ndarray
    allowed_bitmask: np.ndarray


@small_helper
def _from_float16(half: int) -> Any:
    # In integers, since not every processor has the conversion.
    size = half & 0x7FFF
    bias = 224 << 23 if size >= 0x7C00 else 112 << 23
    normal = reinterpret(np.uint32((size << 13) + bias), np.float32)
    value = np.float32(np.int32(size)) * np.float32(2.0**-24) if size < 0x400 else normal
    return -value if half & 0x8000 else value


@helper
def copy_row(row: Row, address: int, stride: int, dtype: int, from_probs: bool) -> None:
    """Fill `row` from the items at `address`, which are `stride` items apart."""
    floats, halves = pointer(address, np.float32), pointer(address, np.uint16)
    if dtype == FLOAT32:
        for i in range(row.vocab):
            row.logits[i] = floats[i * stride]
    elif dtype == BFLOAT16:
        for i in range(row.vocab):
            row.logits[i] = reinterpret(np.uint32(halves[i * stride] << 16), np.float32)
    else:
        for i in range(row.vocab):
            row.logits[i] = _from_float16(halves[i * stride])
    if from_probs:
        for i in range(row.vocab):
            x = flush(row.logits[i])
            row.logits[i] = MASKED if x == 0 else x if x > 0 else np.float32(np.nan)


@small_helper
def penalised(logit: Any, times: int, repetition: Any, frequency: Any, presence: Any) -> Any:
    """The logit of a token of the history, which was generated so many times."""
    x = flush(logit)
    x = flush(x / repetition if x > 0 else x * repetition)
    less = flush(x - flush(flush(frequency) * np.float32(np.int32(times)))) - flush(presence)
    return less if times > 0 else x


@helper
def _penalise(logits: Any, marks: Any, history: np.ndarray, settings: Any) -> None:
    """Penalise each token of the history once. A mark is 1 + the times that it was generated."""
    for token in history:
        marks[token] = 1
    for token in history[settings.prompt_len :]:
        marks[token] += 1
    penalties = settings.repetition_penalty, settings.frequency_penalty, settings.presence_penalty
    for token in history:
        if marks[token]:
            logits[token], marks[token] = penalised(logits[token], marks[token] - 1, *penalties), 0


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
def apply_mask(logits: Any, words: np.ndarray, vocab: int) -> None:
    for i, word in enumerate(words):
        if word != -1:
            for bit in range(min(32, vocab - 32 * i)):
                logits[32 * i + bit] += np.float32(0) if word >> bit & 1 else MASKED


@helper
def apply_edits(row: Row, marks: Any, lists: EditLists, line: int, settings: Any) -> None:
    """Edit a working copy. `marks` is room for one int32 a token."""
    logits = row.logits
    for i, token in enumerate(lists.bias_tokens[line]):
        if token >= 0:
            logits[token] = flush(logits[token]) + flush(lists.bias_values[line, i])
    history = lists.history[line][: settings.history_len]
    _penalise(logits, marks, history, settings)
    if settings.no_repeat_ngram_size:
        ban_repeats(logits, history, settings.no_repeat_ngram_size)
    if settings.history_len - settings.prompt_len < settings.min_tokens:
        for token in lists.end_tokens[line]:
            if token >= 0:
                logits[token] += MASKED
    apply_mask(logits, lists.allowed_bitmask[line], row.vocab)
