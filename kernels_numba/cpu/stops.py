"""Whether a row goes on after a token."""

from typing import Any

from kernels_numba import batch_layout as at
from kernels_numba.cpu.weights import helper, small_helper


@helper
def _stops_here(stops: Any, tokens: Any, length: int, position: int) -> bool:
    i = 0
    while i < len(stops):
        size, matched = stops[i], 0
        while (
            matched < min(size, position)
            and stops[i + size - matched] == tokens[length - 1 - matched]
        ):
            matched += 1
        if matched == size:
            return True
        i += size + 1
    return False


@small_helper
def finish_reason(row: Any, words: Any, tokens: Any, length: int) -> int:
    """Whether a sequence ends with the last of its `length` tokens. `words` are its lists."""
    stops = words[2 * row.bias_count + row.end_count :][: row.stop_words]
    position = length - row.prompt_len
    if len(stops) and position > row.min_tokens and _stops_here(stops, tokens, length, position):
        return at.FINISHED_STOP
    return at.FINISHED_LENGTH if length >= row.max_len else at.RUNNING


@small_helper
def is_accepted(draft: int, token: int) -> bool:
    return token >= 0 and (draft == at.RIGHT_DRAFT or draft == token)
