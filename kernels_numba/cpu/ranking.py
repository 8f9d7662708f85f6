"""Cutting a list of candidates at a rank or at a mass, without sorting it unless it is short.

A list of n entries is followed by a wide vector of padding: masked values, with no weight.
Integer weights are held as float32, which they fit exactly.
"""

from typing import Any, NamedTuple

import numpy as np

from kernels_numba.cpu.lanes import (
    WIDE,
    WIDTH,
    advance,
    bitmask,
    count_bits,
    larger,
    largest,
    load,
    load_wide,
    permute,
    quarters,
    reinterpret,
    repeat,
    repeat_wide,
    set_lanes,
    smaller,
    sort_64,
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
# After so many interpolated pivots a search bisects, which no input can slow down much.
_GUESSES = 8
# Up to so many entries, sorting is quicker than a search, whose branches are random.
SHORT_LIST = 2 * WIDE


class Candidates(NamedTuple):
    """Pointers to a list in token order, and to room for a search through it."""

    tokens: Any
    values: Any
    weights: Any
    spare_values: Any
    spare_weights: Any


@small_helper
def compact(v: Any, bits: int) -> Any:
    """The lanes whose bit is set, moved to the front. The other lanes hold anything."""
    return permute(v, set_lanes(bits))


@small_helper
def _add_weights(run: Any, weights: Any) -> Any:
    a, b, c, d = quarters(weights)
    return run + ((to_float64(a) + to_float64(b)) + (to_float64(c) + to_float64(d)))


@small_helper
def mass_above(values: Any, weights: Any, n: int, pivot: Any) -> tuple[int, Any]:
    """The weight and the number of the entries over `pivot`."""
    mass, count, i = 0, repeat_wide(np.int32(0)), 0
    while i < n:
        run, end = repeat(0.0), min(i + _EXACT_RUN, n)
        while i < end:
            above = load_wide(values, i) > pivot
            run = _add_weights(run, where(above, load_wide(weights, i), 0))
            count += where(above, 1, 0)
            i += WIDE
        mass += int(total(run))
    return mass, np.int64(total(count))


@small_helper
def count_above(values: Any, n: int, pivot: Any) -> Any:
    count, i = repeat_wide(np.int32(0)), 0
    while i < n:
        count += where(load_wide(values, i) > pivot, 1, 0)
        i += WIDE
    return np.int64(total(count))


@small_helper
def _extremes(values: Any, n: int, low: Any, high: Any) -> tuple[Any, Any]:
    """The least value over `low`, and the greatest that is not over `high`."""
    least, greatest = repeat(-MASKED), repeat(MASKED)
    for i in range(0, n, 2 * WIDTH):  # wide vectors would not fit in the registers
        a, b = load(values, i), load(values, i + WIDTH)
        least = smaller(least, smaller(where(a > low, a, -MASKED), where(b > low, b, -MASKED)))
        greatest = larger(greatest, larger(where(a > high, MASKED, a), where(b > high, MASKED, b)))
    return np.float32(0) - largest(0 - least), largest(greatest)


@small_helper
def pad(values: Any, weights: Any, n: int) -> None:
    store(values, n, repeat_wide(MASKED))
    store(weights, n, repeat_wide(np.float32(0)))


@small_helper
def _rough_log(count: int) -> Any:
    return np.float32(reinterpret(np.float32(count + 1), np.int32))


@helper
def find_cut(
    room: Candidates, values: Any, n: int, target: int, mass: int, slack: int
) -> tuple[Any, int]:
    """Where the ranks of a list first add up to `target`: by count if `mass` is 0, and else by
    `room.weights`, whose sum it is. A count may pass the target by `slack`.

    Returns a value, and how much of the target is left for the entries equal to it. The value is
    the least unmasked one if the target is out of reach.
    """
    weights, by_mass = room.weights, mass > 0
    # The cut lies in (low, high]. Over each end lie so many entries, and so much of the target.
    low, n_low, over_low = MASKED, n, mass
    high, n_high, over_high = -LOWEST, 0, 0
    least, stalls, rounds = low, 2, 0
    while True:
        if stalls >= 2 or n_low - n_high == 1:  # move both ends onto entries
            least, high = _extremes(values, n, low, high)
            if least == high:
                return high, target - over_high
            stalls = 0
        share, rounds = np.float32(0.5), rounds + 1
        if rounds <= _GUESSES and not by_mass:  # counts of logits tend to fall exponentially
            top = _rough_log(n_low)
            share = (top - _rough_log(target + slack // 2)) / (top - _rough_log(n_high))
        elif rounds <= _GUESSES and n >= _WORTH_COMPACTING:
            share = np.float32((over_low - target) / (over_low - over_high))
        share = min(max(share, np.float32(1 / 16)), np.float32(15 / 16))
        pivot = least * (np.float32(1) - share) + high * share
        if not least <= pivot < high:
            pivot = least
        if by_mass:
            amount, count = mass_above(values, weights, n, pivot)
        else:
            amount = count = count_above(values, n, pivot)
            if target <= count <= target + slack:
                return pivot, 0
        stalls = (stalls + 1) * ((count == n_low) | (count == n_high))
        if amount >= target:
            low, least, n_low, over_low = pivot, pivot, count, amount
        else:
            high, n_high, over_high = pivot, count, amount
        if n >= _WORTH_COMPACTING and 4 * (n_low - n_high) <= n:
            n = _keep_between(room, values, weights, n, low, high, by_mass)
            values, weights = room.spare_values, room.spare_weights
            target, over_low = target - over_high, over_low - over_high
            n_low, n_high, over_high = n, 0, 0


@small_helper
def _keep_between(
    room: Candidates, values: Any, weights: Any, n: int, low: Any, high: Any, weighed: bool
) -> int:
    """Move the entries in (low, high] to the spare list. Returns how many."""
    kept = 0
    for i in range(0, n, WIDTH):
        x = load(values, i)
        bits = bitmask((x > low) & (high >= x))
        if weighed:
            store(room.spare_weights, kept, compact(load(weights, i), bits))
        store(room.spare_values, kept, compact(x, bits))
        kept += count_bits(bits)
    pad(room.spare_values, room.spare_weights, kept)
    return kept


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
    cut, ties = find_cut(c, c.values, n, k, np.int64(0), np.int64(0))
    return keep_above(c, n, cut, ties)


@small_helper
def sort_short_list(c: Candidates, n: int) -> Candidates:
    """The values of a short list in the spare room, best first. They have no tokens."""
    store(c.values, n + WIDE, repeat_wide(MASKED))
    sort_64(c.values, c.spare_values)
    return Candidates(c.tokens, c.spare_values, c.spare_weights, c.values, c.weights)


@helper
def weigh_all(c: Candidates, n: int, best: Any, scale: Any) -> int:
    """Fill in the candidates' integer weights, and return their sum."""
    mass = 0
    for start in range(0, n, _EXACT_RUN):
        run = repeat(0.0)
        for i in range(start, min(start + _EXACT_RUN, n), WIDE):
            weights = truncate(weigh(load_wide(c.values, i), best, scale))
            store(c.weights, i, weights)
            run = _add_weights(run, weights)
        mass += int(total(run))
    return mass


@helper
def crossing(c: Candidates, n: int, target: int) -> int:
    """The first candidate whose running sum of weights exceeds `target`."""
    i, stride = 0, 8 * WIDE
    while i + stride < n:
        mass, _ = mass_above(advance(c.values, i), advance(c.weights, i), stride, MASKED)
        if mass > target:
            break
        i, target = i + stride, target - mass
    while target >= int(c.weights[i]):
        i, target = i + 1, target - int(c.weights[i])
    return i
