"""The n-gram proposer of draft tokens, which runs on the host for every back end."""

from typing import Any

import numpy as np

from kernels_numba import batch_layout as at
from kernels_numba.cpu.lanes import WIDE, bitmask, load_wide, lowest_bit, pointer
from kernels_numba.cpu.spans import loop

LONGEST_NGRAM = 4


@loop
def _after_longest_match(tokens: Any) -> int:
    last, longest, after = len(tokens) - 1, 0, len(tokens)
    words = pointer(np.int64(tokens.ctypes.data), np.int32)
    for first in range(0, last, WIDE):
        if first + WIDE <= last:
            ends = bitmask(load_wide(words, first) == tokens[last])
        else:
            ends = 0
            for i in range(last - first):
                ends |= (words[first + i] == words[last]) << i
        while ends:
            end, size, ends = first + lowest_bit(ends), 1, ends & (ends - 1)
            while size < min(LONGEST_NGRAM, end + 1) and words[end - size] == words[last - size]:
                size += 1
            if size == LONGEST_NGRAM:
                return end + 1
            if size > longest:
                longest, after = size, end + 1
    return after


@loop
def look_up(tokens: Any, drafts: Any, blank: int) -> int:
    """Draft what followed the first occurrence of the longest tail that occurs earlier.

    Returns how many drafts there are. The other places get `blank`.
    """
    found = tokens[_after_longest_match(tokens) :][: len(drafts)]
    for place in range(len(drafts)):
        drafts[place] = found[place] if place < len(found) else blank
    return len(found)


@loop
def propose_ngrams(slots: Any, history: Any, extents: Any, proposals: Any, counts: Any) -> None:
    """Fill `proposals[slot]`, and `counts` by column."""
    for column, slot in enumerate(slots):
        tokens = history[extents[at.START, slot] :][: extents[at.LENGTH, slot]]
        counts[column] = look_up(tokens, proposals[slot], np.int64(at.WRONG_DRAFT))
