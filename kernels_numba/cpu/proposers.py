"""The proposers of draft tokens, which run on the host for every back end."""

from typing import Any

from numpy import uint32, uint64

from kernels_numba import batch_layout as at
from kernels_numba.cpu.spans import loop, splitmix

LONGEST_NGRAM = 4


@loop
def fill_seeded_drafts(rows: Any, acceptance: Any, drafts: Any) -> None:
    """Fill `drafts[line, row]`. Which are right depends only on the seed, position and place."""
    places = len(acceptance) + 1
    for i in range(drafts.shape[1]):
        row, position = rows[i], rows[i].position
        for first in range(0, len(drafts), places):
            right = 0
            for place in range(places):
                draft = at.WRONG_DRAFT if place < row.drafts else at.NO_DRAFT
                if right == place < row.drafts:
                    coin = uint32(splitmix(~row.seed, position + place) >> uint64(32))
                    if coin < acceptance[place] * 2.0**32:
                        draft, right = at.RIGHT_DRAFT, right + 1
                drafts[first + place, i] = draft
            position += right + 1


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
