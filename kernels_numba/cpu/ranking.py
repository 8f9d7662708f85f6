"""Cutting a list of candidates at a rank or at a mass, without sorting it.

A list of n entries is followed by one vector of padding: masked values, with no weight.
Integer weights are held as float32, which they fit exactly.
"""

from typing import Any, NamedTuple

import numpy as np

from kernels_numba.cpu.lanes import (
    WIDTH,
    advance,
    bitmask,
    compact,
    count_bits,
    larger,
    largest,
    load,
    repeat,
    store,
    to_float64,
    total,
    truncate,
    where,
)
from kernels_numba.cpu.weights import LOWEST, MASKED, helper, small_helper, weigh

# So many integer weights add up exactly in float64.
_EXACT_RUN = 4096
# Shorter lists are cheaper to read again than to compact.
_WORTH_COMPACTING = 512


class Candidates(NamedTuple):
    """Pointers to a list in token order, and to room for a search through it."""

    tokens: Any
    values: Any
    weights: Any
    spare_values: Any
    spare_weights: Any


@small_helper
def mass_above(values: Any, weights: Any, n: int, pivot: Any) -> tuple[int, int]:
    """The weight and the number of the entries over `pivot`."""
    mass, count, i = 0, repeat(np.int32(0)), 0
    while i < n:
        run, end = repeat(0.0), min(i + _EXACT_RUN, n)
        while i < end:
            above = load(values, i) > pivot
            run += to_float64(where(above, load(weights, i), 0))
            count = where(above, count + 1, count)
            i += WIDTH
        mass += np.int64(total(run))
    return mass, np.int64(total(count))


@small_helper
def _count_above(values: Any, n: int, pivot: Any) -> int:
    count, i = repeat(np.int32(0)), 0
    while i < n:
        count += where(load(values, i) > pivot, repeat(np.int32(1)), 0)
        i += WIDTH
    return np.int64(total(count))


@helper
def _extremes(values: Any, n: int, low: Any, high: Any) -> tuple[Any, Any]:
    """The least value over `low`, and the greatest that is not over `high`."""
    negated_least = greatest = repeat(MASKED)
    for i in range(0, n, WIDTH):
        x = load(values, i)
        negated_least = larger(negated_least, where(x > low, 0 - x, MASKED))
        greatest = larger(greatest, where(x > high, MASKED, x))
    return np.float32(0) - largest(negated_least), largest(greatest)


@small_helper
def pad(values: Any, weights: Any, n: int) -> None:
    store(values, n, MASKED)
    store(weights, n, 0)


@helper
def find_cut(room: Candidates, values: Any, n: int, target: int, by_mass: bool) -> tuple[Any, int]:
    """Where the ranks of a list first add up to `target`, by count or by `room.weights`.

    Returns a value, and how much of the target is left for the entries equal to it. The unmasked
    entries must reach the target. The search bisects values, and drops what it has ruled out.
    """
    weights = room.weights
    # The cut lies in (low, high], so among `n_low - n_high` entries. `above` is what lies over it.
    low, high, n_low, n_high, above = MASKED, -LOWEST, n, 0, 0
    least, stalls = low, 2
    while True:
        if stalls >= 2 or n_low - n_high == 1:
            least, high = _extremes(values, n, low, high)
            if least == high:
                return high, target - above
            stalls = 0
        pivot = least * np.float32(0.5) + high * np.float32(0.5)
        if not least <= pivot < high:
            pivot = least
        if by_mass:
            amount, count = mass_above(values, weights, n, pivot)
        else:
            amount = count = _count_above(values, n, pivot)
            if count == target:
                return pivot, 0
        stalls = (stalls + 1) * ((count == n_low) | (count == n_high))
        if amount >= target:
            low, least, n_low = pivot, pivot, count
        else:
            high, n_high, above = pivot, count, amount
        if n >= _WORTH_COMPACTING and 4 * (n_low - n_high) <= n:
            left = 0
            for i in range(0, n, WIDTH):
                x = load(values, i)
                bits = bitmask((x > low) & (high >= x))
                if by_mass:
                    store(room.spare_weights, left, compact(load(weights, i), bits))
                store(room.spare_values, left, compact(x, bits))
                left += count_bits(bits)
            values, weights = room.spare_values, room.spare_weights
            pad(values, weights, left)
            n, n_low, n_high, target, above = left, left, 0, target - above, 0


@helper
def keep_above(c: Candidates, n: int, cut: Any, ties: int) -> int:
    """Keep the candidates over `cut` and the first `ties` equal to it. Returns how many."""
    kept = 0
    for i in range(0, n, WIDTH):
        x = load(c.values, i)
        tied = bitmask(x == cut) if ties else 0
        if count_bits(tied) > ties:
            later = tied
            for _ in range(ties):
                later &= later - 1
            tied ^= later
        ties -= count_bits(tied)
        bits = bitmask(x > cut) | tied
        store(c.values, kept, compact(x, bits))
        store(c.tokens, kept, compact(load(c.tokens, i), bits))
        store(c.weights, kept, compact(load(c.weights, i), bits))
        kept += count_bits(bits)
    pad(c.values, c.weights, kept)
    return kept


@small_helper
def keep_best(c: Candidates, n: int, k: int) -> int:
    """Keep the first `k` ranks. Returns how many there are."""
    if n <= k:
        return n
    cut, ties = find_cut(c, c.values, n, k, np.bool_(False))
    return keep_above(c, n, cut, ties)


@helper
def weigh_all(c: Candidates, n: int, best: Any, scale: Any) -> int:
    """Fill in the candidates' integer weights, and return their sum."""
    mass = 0
    for start in range(0, n, _EXACT_RUN):
        run = repeat(0.0)
        for i in range(start, min(start + _EXACT_RUN, n), WIDTH):
            weights = truncate(weigh(load(c.values, i), best, scale))
            store(c.weights, i, weights)
            run += to_float64(weights)
        mass += np.int64(total(run))
    return mass


@helper
def crossing(c: Candidates, n: int, target: int) -> int:
    """The first candidate whose running sum of weights exceeds `target`."""
    i, stride = 0, 32 * WIDTH
    while i + stride < n:
        mass, _ = mass_above(advance(c.values, i), advance(c.weights, i), stride, MASKED)
        if mass > target:
            break
        i, target = i + stride, target - mass
    while target >= np.int64(c.weights[i]):
        i, target = i + 1, target - np.int64(c.weights[i])
    return i
