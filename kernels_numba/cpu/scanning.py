"""One pass over a row of logits, and the return to the few groups of tokens that matter."""

from typing import Any, NamedTuple

import numpy as np

from kernels_numba.cpu.lanes import (
    WIDE,
    WIDTH,
    advance,
    bitmask,
    count_bits,
    either_nan,
    larger,
    largest,
    load,
    load_columns,
    lowest_bit,
    permute,
    pointer,
    prefetch,
    quarters,
    repeat,
    repeat_wide,
    set_lanes,
    store,
    to_float64,
    total,
    truncate,
)
from kernels_numba.cpu.ranking import Candidates, count_above, find_cut, keep_best, pad
from kernels_numba.cpu.weights import (
    LOWEST,
    MASKED,
    ONE,
    flush,
    flush_lanes,
    helper,
    small_helper,
    weigh,
    weigh_one,
)

GROUP = 128  # tokens that share one recorded maximum
TILE = WIDTH * GROUP  # so the peaks of a tile are one vector
_LINES = 7  # arrays of a row's length in the scratch memory
AHEAD = 1024  # how far ahead of the pass, in tokens, memory is fetched


class Row(NamedTuple):
    """Pointers to a float32 row, and to what the pass over it records."""

    logits: Any
    vocab: int
    last_group: Any  # a copy of a partial last group, filled up with masked tokens
    peaks: Any  # each group's largest logit
    tile_masses: Any
    usual_floor: Any  # of top-k in earlier rows. It decides the speed, and never the result


def new_scratch(vocab: int) -> np.ndarray:
    """Working memory for one thread and rows of up to `vocab` tokens."""
    return np.zeros(_LINES * _line.py_func(vocab) + 16, np.int32)


@small_helper
def _line(vocab: int) -> int:
    # The odd length keeps the lines from falling into the same cache sets.
    return (vocab + TILE - 1) // TILE * TILE + 144


@small_helper
def lay_out(scratch: np.ndarray, logits: int, vocab: int) -> tuple[Row, Candidates]:
    """Divide the scratch memory. With `logits` 0 the row lies there too, to be filled in."""
    start, size = (np.int64(scratch.ctypes.data) + 63) & -64, 4 * _line(vocab)
    row = Row(
        pointer(logits if logits else start + 6 * size, np.float32),
        vocab,
        pointer(start, np.float32),
        pointer(start + 4 * GROUP, np.float32),
        pointer(start + size // 2, np.int64),
        pointer(start + size - 4, np.float32),
    )
    return row, Candidates(
        pointer(start + size, np.int32),
        pointer(start + 2 * size, np.float32),
        pointer(start + 3 * size, np.float32),
        pointer(start + 4 * size, np.float32),
        pointer(start + 5 * size, np.float32),
    )


@small_helper
def count_groups(row: Row) -> int:
    return (row.vocab + GROUP - 1) // GROUP


@small_helper
def group_logits(row: Row, group: int) -> Any:
    whole = (group + 1) * GROUP <= row.vocab
    return advance(row.logits, group * GROUP) if whole else row.last_group


@helper
def _tile_sum(row: Row, first: int, end: int, peak: Any, scale: Any) -> int:
    """The sum of the truncated packs in a range of groups. Each lane adds up one pack."""
    packs = repeat(0.0)
    for group in range(first, end):
        logits = group_logits(row, group)
        for i in range(0, GROUP, WIDTH * WIDTH):
            pack = repeat(np.float32(0))
            for half in range(2):
                prefetch(logits, i + 32 * half + 2 * AHEAD)
                prefetch(logits, i + 32 * half + 2 * AHEAD + 16)
                a, b, c, d = quarters(weigh(load_columns(logits, i + 4 * half), peak, scale))
                pack = pack + a + b + c + d
            packs += to_float64(truncate(pack))
    return int(total(packs))


@helper
def scan(row: Row, scale: Any, with_mass: bool) -> tuple[Any, int]:
    """Read the row once. Returns its largest logit, not finite if the row fails, and its mass."""
    groups, whole = count_groups(row), row.vocab // GROUP * GROUP
    if whole < row.vocab:
        for i in range(GROUP):
            row.last_group[i] = row.logits[whole + i] if whole + i < row.vocab else MASKED
    best, nans = MASKED, 0
    for first in range(0, groups, WIDTH):
        end, tile_peak = min(first + WIDTH, groups), MASKED
        for group in range(first, end):
            logits = group_logits(row, group)
            peak = repeat(MASKED)
            nan = either_nan(peak, peak)
            for i in range(0, GROUP, 2 * WIDTH):
                prefetch(logits, i + AHEAD)
                a, b = load(logits, i), load(logits, i + WIDTH)
                peak = larger(peak, larger(a, b))
                nan |= either_nan(a, b)
            nans |= bitmask(nan)
            row.peaks[group] = flush(largest(peak))
            tile_peak = larger(tile_peak, row.peaks[group])
        best = larger(best, tile_peak)
        if with_mass and tile_peak > MASKED:
            row.tile_masses[first // WIDTH] = _tile_sum(row, first, end, tile_peak, scale)
    store(row.peaks, groups, repeat_wide(MASKED))
    if nans or not np.isfinite(best):
        return MASKED, 0
    mass = 0
    for tile in range((groups + WIDTH - 1) // WIDTH if with_mass else 0):
        weight = np.float64(weigh_one(largest(load(row.peaks, tile * WIDTH)), best, scale))
        share = int(row.tile_masses[tile] * (weight / ONE)) if weight >= 1 else 0
        row.tile_masses[tile] = share
        mass += share
    return best, mass


@helper
def gather(row: Row, c: Candidates, floor: Any, first: int, end: int) -> int:
    """List the tokens from `floor` up in the tiles from `first` to `end`. Returns how many."""
    n = 0
    for start in range(first * WIDTH, min(end * WIDTH, count_groups(row)), WIDTH):
        groups = bitmask(load(row.peaks, start) >= floor)
        while groups:
            group = start + lowest_bit(groups)
            groups &= groups - 1
            logits = group_logits(row, group)
            for i in range(0, GROUP, WIDTH):
                x = flush_lanes(load(logits, i))
                bits = bitmask(x >= floor)
                store(c.values, n, permute(x, set_lanes(bits)))
                store(c.tokens, n, set_lanes(bits) + (group * GROUP + i))
                n += count_bits(bits)
    pad(c.values, c.weights, n)
    return n


@small_helper
def gather_all(row: Row, c: Candidates, floor: Any) -> int:
    return gather(row, c, floor, np.int64(0), row.vocab)


@helper
def gather_at_least(row: Row, c: Candidates, k: int, slack: int) -> int:
    """List the first `k` ranks and perhaps more. It takes no pains to leave out `slack` more."""
    groups, floor, end = count_groups(row), LOWEST, row.vocab
    if k < groups:  # the k-th largest peak is a lower bound on the k-th largest logit
        floor, ties = find_cut(c, row.peaks, groups, k, np.int64(0), np.int64(0))
        for group in range(groups if ties else 0):  # later ties can only lose to the first ones
            tied = (row.peaks[group] == floor) & (ties > 0)
            if tied or row.peaks[group] > floor:
                ties, end = ties - tied, group // WIDTH + 1
        if ties:  # fewer than k groups have an unmasked token
            floor = LOWEST
    elif row.vocab % WIDE == 0:  # the row is a list as it stands
        floor = max(row.usual_floor[0], LOWEST)
        if not (slack and k <= count_above(row.logits, row.vocab, floor) <= k + slack):
            floor, _ = find_cut(c, row.logits, row.vocab, k, np.int64(0), slack)
            row.usual_floor[0] = 0.875 * row.usual_floor[0] + 0.125 * floor
    return gather(row, c, flush(floor), np.int64(0), end)


@small_helper
def gather_best(row: Row, c: Candidates, k: int) -> int:
    """List the first `k` ranks, or all the unmasked tokens if they are fewer."""
    return keep_best(c, gather_at_least(row, c, k, np.int64(0)), k)
