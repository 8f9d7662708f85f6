"""Beam search's choice of candidates."""

from typing import NamedTuple

import numpy as np

from kernels_numba.gpu.primitives import view
from kernels_numba.gpu.runtime import cuda

MASKED = np.float32(-np.inf)


class Beams(NamedTuple):
    """`tokens` and `logprobs` hold each beam's best `width` continuations."""

    bounds: int  # group g is the beams from bounds[g] up to bounds[g + 1]
    scores: int
    tokens: int
    logprobs: int
    width: int


def select_candidates(beams: Beams, keep: int, scores: int, picks: int) -> None:
    """A block a group. A candidate's place is the number that beat it.

    The group's line of `scores` gets the best `keep` sums, and that of `picks` their indices in
    `tokens`, or -1 past the last finite one.
    """
    group, width = cuda.blockIdx.x, beams.width
    bounds, tokens = view(beams.bounds, np.int32), view(beams.tokens, np.int32)
    so_far, logprobs = view(beams.scores, np.float32), view(beams.logprobs, np.float32)
    best = view(scores + 4 * group * keep, np.float32)
    chosen = view(picks + 4 * group * keep, np.int32)
    for i in range(cuda.threadIdx.x, keep, cuda.blockDim.x):
        best[i], chosen[i] = MASKED, -1
    cuda.syncthreads()
    low, high = bounds[group], bounds[group + 1]
    for i in range(low * width + cuda.threadIdx.x, high * width, cuda.blockDim.x):
        beam, place = i // width, 0
        score = so_far[beam] + logprobs[i]
        if not score > MASKED:
            continue
        for other in range(low, high):
            for j in range(other * width, (other + 1) * width):
                rival = so_far[other] + logprobs[j]
                wins_tie = other < beam or (other == beam and tokens[j] < tokens[i])
                if rival > score or (rival == score and wins_tie):
                    place += 1
            if place >= keep:
                break
        if place < keep:
            best[place], chosen[place] = score, i
