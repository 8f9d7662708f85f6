"""The arrays of sequences that hold a slot. The scheduler hands out slots and writes the arrays."""

import numpy as np
from numpy.typing import NDArray


class Sequences:
    """Token ids by slot. Growing replaces the arrays, so never keep one across calls."""

    def __init__(self, slots: int = 16, width: int = 256) -> None:
        self.tokens: NDArray[np.int32] = np.zeros((slots, width), np.int32)
        self.slots = slots
        self.width = width
