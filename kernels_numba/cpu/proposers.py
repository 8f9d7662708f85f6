"""The n-gram proposer of draft tokens, which runs on the host for every back end."""

from typing import Any

from kernels_numba import batch_layout as at
from kernels_numba.cpu.spans import loop

LONGEST_NGRAM = 4


@loop
def propose_ngrams(slots: Any, history: Any, extents: Any, proposals: Any, counts: Any) -> None:
    """Draft what followed the first occurrence of the longest tail that occurs earlier.

    `proposals[slot]` is padded with wrong drafts, for a scheduler that asks before it knows.
    """
    for column, slot in enumerate(slots):
        tokens = history[extents[at.START, slot] :][: extents[at.LENGTH, slot]]
        last, longest, after = len(tokens) - 1, 0, len(tokens)
        for end in range(last):
            if tokens[end] == tokens[last]:
                size = 1
                while (
                    size < min(LONGEST_NGRAM, end + 1) and tokens[end - size] == tokens[last - size]
                ):
                    size += 1
                if size > longest:
                    longest, after = size, end + 1
                    if size == LONGEST_NGRAM:
                        break
        counts[column] = min(proposals.shape[1], len(tokens) - after)
        for place in range(proposals.shape[1]):
            found = place < counts[column]
            proposals[slot, place] = tokens[after + place] if found else at.WRONG_DRAFT
