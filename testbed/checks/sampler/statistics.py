"""Whether tokens could have come from a distribution, with a bound on false alarms.

A count of draws is compared with its probability by the Chernoff bound, which holds for any
number of draws and any probability, however small.
"""

import math
from typing import NamedTuple

import numpy as np

FALSE_ALARM = 1e-6  # for a whole check of a sound sampler
_MAX_COUNTS = 100_000  # more than a whole check compares
_THRESHOLD = math.log(2 * _MAX_COUNTS / FALSE_ALARM)
_POWER = 0.99
_SINGLES, _RUNS = 64, 16


class Mismatch(NamedTuple):
    message: str
    draws: int  # enough to see it again


def smallest_bias(draws: int) -> float:
    """The error in a counted probability that is found 99 times in 100 (Hoeffding, Pinsker)."""
    return (math.sqrt(_THRESHOLD / 2) + math.sqrt(-math.log(1 - _POWER) / 2)) / math.sqrt(draws)


def draws_to_see(probability: float) -> int:
    """So many draws without an event of this probability are a mismatch."""
    return math.ceil(1.1 * _THRESHOLD / probability)


def wrong_support(tokens: np.ndarray, probs: np.ndarray) -> Mismatch | None:
    """A token that must not be drawn, or one that should have been."""
    outside = tokens[(tokens < 0) | (tokens >= len(probs))]
    if len(outside):
        what = "failed" if outside[0] < 0 else f"gave token {outside[0]}, past the vocabulary"
        return Mismatch(f"a valid row {what}", _draws_for(len(outside), len(tokens)))
    counts = np.bincount(tokens, minlength=len(probs))
    if (extra := counts * (probs == 0)).any():
        token = extra.argmax()
        return Mismatch(
            f"token {token} is not in the kept set, but was drawn {counts[token]:,} times "
            f"in {len(tokens):,}",
            _draws_for(counts[token], len(tokens)),
        )
    missing = probs * (counts == 0)
    if missing.max() * len(tokens) > _THRESHOLD:
        token = missing.argmax()
        return Mismatch(
            f"token {token} is kept with probability {probs[token]:.3g}, but was never drawn "
            f"in {len(tokens):,}",
            len(tokens),
        )
    return None


def _draws_for(count: int, draws: int) -> int:
    return min(draws, max(1000, 20 * draws // count))


def wrong_frequency(tokens: np.ndarray, probs: np.ndarray, noun: str = "token") -> Mismatch | None:
    """Count the likeliest tokens, leading runs of ranks, and leading runs of ids."""
    if mismatch := wrong_support(tokens, probs):
        return mismatch
    seen = np.bincount(tokens, minlength=len(probs)) / len(tokens)
    ranks = np.argsort(-probs, kind="stable")
    singles = ranks[:_SINGLES]
    ends = np.unique(np.linspace(0, len(probs) - 1, _RUNS).astype(int))
    names = [f"{noun} {token}" for token in singles]
    names += [f"the {rank + 1} likeliest {noun}s" for rank in range(len(singles))]
    names += [f"{noun}s 0 to {end}" for end in ends]
    observed, expected = (
        np.concatenate([x[singles], x[singles].cumsum(), x.cumsum()[ends]]).clip(1e-12, 1 - 1e-12)
        for x in (seen, probs)
    )
    evidence = len(tokens) * (
        observed * np.log(observed / expected)
        + (1 - observed) * np.log((1 - observed) / (1 - expected))
    )
    worst = int(evidence.argmax())
    if evidence[worst] <= _THRESHOLD:
        return None
    return Mismatch(
        f"{names[worst]}: probability {expected[worst]:.4f}, but frequency {observed[worst]:.4f} "
        f"in {len(tokens):,} draws",
        min(len(tokens), max(1000, int(len(tokens) * 8 * _THRESHOLD / evidence[worst]))),
    )
