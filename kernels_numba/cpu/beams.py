"""Beam search's choice of candidates."""

from typing import Any

import numpy as np

from kernels_numba.cpu.jit import jit
from kernels_numba.cpu.scanning import lay_out, scan
from kernels_numba.cpu.weights import logprob, scale_of


@jit
def fill_logprobs(logits: Any, scratch: Any, out: Any) -> None:
    """The sampler's raw logprob of every token of a valid, contiguous row."""
    row, _ = lay_out(scratch, np.int64(logits.ctypes.data), len(logits))
    one, from_probs = np.float32(1), np.bool_(False)
    best, total = scan(row, scale_of(one, from_probs), np.bool_(True))
    for token in range(len(logits)):
        out[token] = logprob(logits[token], best, one, from_probs, total)


@jit
def select_candidates(
    bounds: Any, beam_scores: Any, tokens: Any, logprobs: Any, scores: Any, picks: Any
) -> None:
    """Rank the continuations of each group of beams, the rows `bounds[g]` to `bounds[g + 1]`.

    `tokens[row]` and `logprobs[row]` are a beam's best continuations. `scores[g]` gets the group's
    best sums and `picks[g]` their flat indices in `tokens`, or -1 past the last finite one.
    Ties go to the lower beam, then to the lower token.
    """
    width, keep = tokens.shape[1], scores.shape[1]
    for group in range(len(bounds) - 1):
        best, chosen = scores[group], picks[group]
        for place in range(keep):
            best[place], chosen[place] = -np.inf, -1
        for row in range(bounds[group], bounds[group + 1]):
            for column in range(width):
                score = beam_scores[row] + logprobs[row, column]
                if not score > -np.inf:
                    continue
                place = keep
                while place > 0:
                    rival = chosen[place - 1]
                    wins_tie = rival // width == row and (
                        tokens[row, column] < tokens[row, rival % width]
                    )
                    if score < best[place - 1] or (score == best[place - 1] and not wins_tie):
                        break
                    if place < keep:
                        best[place], chosen[place] = best[place - 1], rival
                    place -= 1
                if place < keep:
                    best[place], chosen[place] = score, row * width + column
