"""The logprobs of one row: the drawn token's, and the best tokens' in rank order."""

from typing import Any

import numpy as np

from kernels_numba.cpu.ranking import Candidates, keep_best
from kernels_numba.cpu.sampling import Kept
from kernels_numba.cpu.scanning import Row, gather_best, scan
from kernels_numba.cpu.weights import MASKED, helper, logprob, scale_of, weigh_one


@helper
def unfiltered(row: Row, from_probs: bool) -> Kept:
    """The whole row at temperature 1, which raw logprobs describe."""
    scale = scale_of(np.float32(1), from_probs)
    best, total = scan(row, scale, np.bool_(True))
    return Kept(total, 0, best, np.float32(1), scale, 0, 0, MASKED)


@helper
def write_logprobs(
    row: Row,
    c: Candidates,
    kept: Kept,
    raw: bool,
    from_probs: bool,
    token: int,
    tokens: np.ndarray,
    values: np.ndarray,
) -> Any:
    """Return the logprob of `token`, and list up to `len(tokens)` of the best."""
    best, temperature, total, n = kept.best, kept.temperature, kept.total, 0
    if len(tokens):
        n = keep_best(c, kept.size, len(tokens)) if kept.size else gather_best(row, c, len(tokens))
    listed = 0
    for i in range(n):
        x = c.values[i]
        if raw or weigh_one(x, best, kept.scale) >= 1:
            place, listed = listed, listed + 1
            while place and values[place - 1] < x:
                tokens[place], values[place] = tokens[place - 1], values[place - 1]
                place -= 1
            tokens[place], values[place] = c.tokens[i], x
    for i in range(listed):
        values[i] = logprob(values[i], best, temperature, from_probs, total)
    return logprob(row.logits[token], best, temperature, from_probs, total)
