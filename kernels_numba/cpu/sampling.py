"""The kept set of one row, and the inverse-CDF draw from it, by docs/arithmetic.md."""

from typing import Any, NamedTuple

import numpy as np

from kernels_numba.cpu.jit import jit
from kernels_numba.cpu.lanes import WIDTH, load, multiply_high, store
from kernels_numba.cpu.ranking import (
    SHORT_LIST,
    Candidates,
    crossing,
    find_cut,
    keep_above,
    keep_best,
    mass_above,
    pad,
    sort_short_list,
    weigh_all,
)
from kernels_numba.cpu.scanning import (
    GROUP,
    Row,
    gather,
    gather_all,
    gather_at_least,
    lay_out,
    new_scratch,
    scan,
)
from kernels_numba.cpu.weights import (
    LOWEST,
    MASKED,
    ONE,
    flush,
    flush_lanes,
    helper,
    min_p_floor,
    scale_of,
    small_helper,
    weigh_one,
)

__all__ = ["Filters", "Kept", "draw", "filter_row", "new_scratch", "sample_row"]

NO_TARGET = (1 << 63) - 1
COLDEST = np.float32(1e-6)  # a lower temperature is greedy
UNKNOWN = np.float32(np.nan)
TOP_K_FIRST, JOINT, MIN_P_FIRST = range(3)
_WORTH_SAMPLING = 4096  # tokens


class Filters(NamedTuple):
    temperature: Any
    top_k: Any
    top_p: Any
    min_p: Any
    order: Any
    from_probs: Any


class Kept(NamedTuple):
    """A row's kept set."""

    total: int  # its weight; 0 if the row fails
    size: int  # how many candidates list it; 0 if no filter is on, and nothing is listed
    best: Any
    temperature: Any  # 1 for a greedy row
    scale: Any
    # The three filters, in the form that the rejection sampler tests.
    top_k: int
    target: int
    floor: Any


@helper
def _sampled_floor(row: Row, c: Candidates, best: Any, scale: Any, below: int) -> Any:
    """A logit under which the row weighs about `below`, judging by one vector of each group."""
    n = row.vocab // GROUP * WIDTH
    for i in range(0, n, WIDTH):
        store(c.values, i, flush_lanes(load(row.logits, i * (GROUP // WIDTH))))
    pad(c.values, c.weights, n)
    mass = weigh_all(c, n, best, scale)
    target = mass - below // (GROUP // WIDTH)
    return find_cut(c, c.values, n, max(target, 1), mass, np.int64(0))[0] if mass else LOWEST


@helper
def _gather_nucleus(
    row: Row, c: Candidates, f: Filters, best: Any, floor: Any, target: int, slack: int
) -> tuple[int, int]:
    """List enough of the best tokens to reach `target`. Returns their number and their weight.

    The tokens outside the nucleus weigh `slack` together. Bounds on its last logit are guessed
    from that, until one is low enough: they decide the speed, and never the result.
    """
    scale, attempt = scale_of(f.temperature, f.from_probs), 0 if slack < ONE // 4 else 1
    while True:
        bound = floor
        if attempt == 0:  # the last token of a small nucleus is seldom far lighter than the slack
            bound = min_p_floor(np.float32(slack / ONE / 32), best, f.temperature, f.from_probs)
        elif attempt <= 2 and row.vocab >= _WORTH_SAMPLING:
            bound = _sampled_floor(row, c, best, scale, int(slack * (0.8 if attempt == 1 else 0.3)))
        n = gather_all(row, c, max(bound, floor))
        mass = weigh_all(c, n, best, scale)
        if mass >= target or bound <= floor:
            return n, mass
        attempt += 1


@small_helper
def _target(top_p: Any, mass: int) -> int:
    return max(1, int(np.ceil(np.float64(top_p) * mass)))


@small_helper
def _cut_short_list(
    c: Candidates, n: int, k: int, top_p: Any, best: Any, scale: Any
) -> tuple[int, int, int]:
    """Top-k and then top-p. Returns the size, weight and target of what is kept."""
    ranked = sort_short_list(c, n)
    pad(ranked.values, ranked.weights, k)
    target, mass, size = _target(top_p, weigh_all(ranked, k, best, scale)), 0, 0
    while mass < target:
        mass, size = mass + int(ranked.weights[size]), size + 1
    cut, ties = ranked.values[size - 1], 1
    while ties < size and ranked.values[size - 1 - ties] == cut:
        ties += 1
    weigh_all(c, keep_above(c, n, cut, ties), best, scale)
    return size, mass, target


@small_helper
def filter_row(row: Row, c: Candidates, f: Filters) -> Kept:
    return filter_scanned_row(row, c, f, UNKNOWN)


@helper
def filter_scanned_row(row: Row, c: Candidates, f: Filters, best: Any) -> Kept:
    """`best` is what a scan of the row has given, or UNKNOWN."""
    temperature, k = f.temperature, f.top_k if 0 < f.top_k < row.vocab else row.vocab
    top_p, min_p, use_k = flush(f.top_p), flush(f.min_p), k < row.vocab
    if temperature < COLDEST:
        temperature, k, use_k, top_p = np.float32(1), 1, True, np.float32(1)
    scale = scale_of(temperature, f.from_probs)
    use_p = top_p < 1
    unfiltered = not (use_k or use_p or min_p > 0)
    min_p_first = f.order == MIN_P_FIRST and min_p > 0
    of_whole_row = use_p and (f.order == JOINT or not (use_k or min_p_first))
    whole = 0
    if unfiltered or of_whole_row or np.isnan(best):
        best, whole = scan(row, scale, unfiltered or of_whole_row)
    if unfiltered or best == MASKED:
        return Kept(whole, 0, best, temperature, scale, k, NO_TARGET, LOWEST)

    floor, target = min_p_floor(min_p, best, temperature, f.from_probs), NO_TARGET
    if of_whole_row:
        target = _target(top_p, whole)
    if of_whole_row and not use_k:
        n, mass = _gather_nucleus(row, c, f, best, floor, target, whole - target)
    else:
        short = k <= SHORT_LIST and use_k and use_p and not (min_p > 0 or of_whole_row)
        slack = SHORT_LIST - k if short else 0
        n = gather_at_least(row, c, k, slack) if use_k else gather_all(row, c, floor)
        if short and n <= SHORT_LIST:
            kept, mass, target = _cut_short_list(c, n, k, top_p, best, scale)
            return Kept(mass, kept, best, temperature, scale, k, target, floor)
        n = keep_best(c, n, k)
        if use_k and min_p_first:
            n = keep_above(c, n, floor, n)
        mass = weigh_all(c, n, best, scale)
        if use_p and not of_whole_row:
            target = _target(top_p, mass)

    if mass >= target:
        cut, left = find_cut(c, c.values, n, target, mass, np.int64(0))
        each = int(weigh_one(cut, best, scale))
        ties = 1 if left <= each else (left + each - 1) // each
        n, mass = keep_above(c, n, cut, ties), target - left + ties * each
    if use_k and min_p > 0:  # the other lists were gathered from the floor up
        n = keep_above(c, n, floor, n)
        mass, _ = mass_above(c.values, c.weights, n, MASKED)
    return Kept(mass, n, best, temperature, scale, k, target, floor)


@helper
def list_tile(row: Row, c: Candidates, kept: Kept, tile: int) -> tuple[int, int]:
    """List the tokens of one tile. Returns their number and their weight."""
    n = gather(row, c, LOWEST, tile, tile + 1)
    return n, weigh_all(c, n, kept.best, kept.scale)


@helper
def draw(row: Row, c: Candidates, kept: Kept, u: np.uint64) -> Any:
    """The token at `u` / 2^64 of the way through the kept weights."""
    n, target = kept.size, multiply_high(u, kept.total)
    if n == 0:
        tile = 0
        while target >= row.tile_masses[tile]:
            tile, target = tile + 1, target - row.tile_masses[tile]
        n, mass = list_tile(row, c, kept, tile)
        target = min(int(target * (mass / row.tile_masses[tile])), mass - 1)
    return np.int64(c.tokens[crossing(c, n, target)])


@jit(_nrt=False)
def sample_row(
    logits: np.ndarray,
    temperature: float,
    top_k: int,
    top_p: float,
    min_p: float,
    order: int,
    u: np.uint64,
    scratch: np.ndarray,
) -> int:
    """A token from a contiguous float32 row, or -1 if the row fails. Nothing is validated."""
    row, c = lay_out(scratch, np.int64(logits.ctypes.data), len(logits))
    filters = Filters(
        np.float32(temperature),
        np.int64(top_k),
        np.float32(top_p),
        np.float32(min_p),
        np.int64(order),
        np.bool_(False),
    )
    kept = filter_row(row, c, filters)
    return draw(row, c, kept, u) if kept.total else -1
