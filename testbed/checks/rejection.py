"""The rejection sampler of docs/arithmetic.md in float64, over any source of random numbers."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from testbed.sampling import reference


class Drawn(NamedTuple):
    token: int
    rounds: int
    margin: float  # the least distance of a round's number from one that draws another token


def overrunning_uniform(seed: int, position: int, reserved: int, round_number: int) -> float:
    """A round's number if each position has only `reserved` counters, and the next one's follow."""
    ahead, offset = divmod(round_number - 1, reserved)
    return reference.uniform(seed, position + ahead, 0, offset + 1)


@np.errstate(divide="ignore")
def draw_by_rejection(
    logits: np.ndarray,
    uniform: Callable[[int], float],
    temperature: float,
    top_k: int,
    top_p: float,
    min_p: float,
    joint: bool,
    min_p_first: bool = False,
) -> Drawn:
    """Draw from an edited row, with `uniform(r)` in round r and no cap on the rounds."""
    values, tokens = logits.astype(np.float64), np.arange(len(logits))
    live, high, margin = values > -np.inf, values.max(), 1.0
    weights = np.exp((values - high) / temperature)
    most = top_k if top_k > 0 else len(values)
    counted = weights * (weights >= min_p) if min_p_first else weights
    mass = weights.sum() if joint else np.sort(counted)[-most:].sum()
    target = max(top_p * mass, 0.5) if top_p < 1 else np.inf  # the best token, of weight 1, stays
    floor = high + np.log(min_p) * temperature

    def is_dropped(value: float, before: np.ndarray) -> bool:
        return bool(before.sum() >= most or weights[before].sum() >= target or value < floor)

    round_number = 0
    while True:
        round_number += 1
        sums, u = np.cumsum(weights * live), uniform(round_number)
        token = int(np.searchsorted(sums, u * sums[-1], side="right"))
        margin = min(margin, abs(sums / sums[-1] - u).min())
        live &= (values > values[token]) | ((values == values[token]) & (tokens < token))
        if not is_dropped(values[token], live):
            return Drawn(token, round_number, margin)
        pivot = float(np.float32((values[token] + high) / 2))
        if is_dropped(pivot, values > pivot):
            live &= values > pivot
        else:
            high = pivot
