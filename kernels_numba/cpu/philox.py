"""Philox4x32-10 (Salmon et al., "Parallel random numbers: as easy as 1, 2, 3", SC 2011)."""

import numpy as np

from kernels_numba.cpu.jit import jit

_WORD = 0xFFFFFFFF


@jit
def philox(c0: int, c1: int, c2: int, c3: int, k0: int, k1: int) -> tuple[int, int, int, int]:
    """Four output words from a counter and a key. Each 32-bit word is held in an int64."""
    for _ in range(10):
        first, second = 0xD2511F53 * c0, 0xCD9E8D57 * c2
        c0, c1 = ((second >> 32) & _WORD) ^ c1 ^ k0, second & _WORD
        c2, c3 = ((first >> 32) & _WORD) ^ c3 ^ k1, first & _WORD
        k0, k1 = (k0 + 0x9E3779B9) & _WORD, (k1 + 0xBB67AE85) & _WORD
    return c0, c1, c2, c3


@jit
def uniform_bits(seed: np.uint64, position: int, stream: int, round_number: int) -> np.uint64:
    """A uniform number of 53 bits in [0, 1), times 2^64."""
    key = np.int64(seed)
    low, high = position & _WORD, (position >> 32) & _WORD
    x0, x1, _, _ = philox(low, high, stream & _WORD, round_number, key & _WORD, (key >> 32) & _WORD)
    return np.uint64(((x0 << 32) | x1) & ~0x7FF)
