"""The seeded proposer's luck. It depends on no token, so a scheduler can plan spans ahead by it."""

from typing import Any

from numpy import uint64

from kernels_numba.cpu.jit import jit


@jit(_nrt=False, nogil=False)
def right_drafts(seed: Any, position: int, drafts: int, acceptance: Any) -> int:
    """How many drafts in a row are right, from output token `position` of a sequence on."""
    for place in range(drafts):
        # SplitMix64, on a stream apart from the one of the `lengths` model's tokens.
        h = ~uint64(seed) + uint64(position + place + 1) * uint64(0x9E3779B97F4A7C15)
        h = (h ^ (h >> uint64(30))) * uint64(0xBF58476D1CE4E5B9)
        h = (h ^ (h >> uint64(27))) * uint64(0x94D049BB133111EB)
        if h >> uint64(32) >= acceptance[place] * 2.0**32:
            return place
    return drafts
