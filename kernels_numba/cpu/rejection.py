"""The pivot rejection sampler of docs/arithmetic.md."""

from typing import Any

import numpy as np

from kernels_numba.cpu.lanes import multiply_high
from kernels_numba.cpu.philox import uniform_bits
from kernels_numba.cpu.ranking import Candidates, crossing, keep_above, mass_above, weigh_all
from kernels_numba.cpu.sampling import Kept
from kernels_numba.cpu.scanning import Row, gather_all
from kernels_numba.cpu.weights import LOWEST, MASKED, flush, helper


@helper
def reject(row: Row, c: Candidates, kept: Kept, settings: Any, max_rounds: int) -> tuple[Any, int]:
    """A token and the round that accepted it, or -1 and `max_rounds` + 1."""
    n, high = gather_all(row, c, LOWEST), kept.best
    live = weigh_all(c, n, kept.best, kept.scale)
    for round_number in range(1, max_rounds + 1):
        u = uniform_bits(settings.seed, settings.position, settings.stream, round_number)
        drawn = crossing(c, n, multiply_high(u, live))
        token, value, ties = np.int64(c.tokens[drawn]), c.values[drawn], 0
        for i in range(drawn):
            ties += c.values[i] == value
        n = keep_above(c, n, value, ties)
        live, _ = mass_above(c.values, c.weights, n, MASKED)
        if n < kept.top_k and live < kept.target and value >= kept.floor:
            return token, round_number
        pivot = flush(np.float32((np.float64(value) + np.float64(high)) * 0.5))
        mass, count = mass_above(c.values, c.weights, n, pivot)
        if count >= kept.top_k or mass >= kept.target or pivot < kept.floor:
            n, live = keep_above(c, n, pivot, np.int64(0)), mass
        else:
            high = pivot
    return -1, max_rounds + 1
