"""Judging draws against the reference under each convention, and shrinking what fails."""

import contextlib
import dataclasses
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from testbed.checks.sampler.probe import Example, Probe, Raised, Wrong
from testbed.checks.sampler.statistics import Mismatch
from testbed.sampling import reference
from testbed.sampling.arrays import narrow, widen
from testbed.sampling.outside import FILTER_ORDERS

Test = Callable[[np.ndarray, np.ndarray], Mismatch | None]

_SHRINK_S = 8.0
# How far sums in the logits' own type may move a top-p or min-p cut.
_ROUNDING = {"float32": 1e-5, "float16": 2e-3, "bfloat16": 1.6e-2}


def expected(example: Example, order: str, nudge: float = 0.0) -> np.ndarray:
    """The example's distributions, if its filters act in `order` and their cuts move by `nudge`."""
    given = dict(example.parameters)
    logits = widen(narrow(example.logits, example.dtype), example.dtype).astype(np.float32)
    for name, off in ("top_p", 1), ("min_p", 0):
        value = np.asarray(given.get(name, off), float)
        given[name] = np.where(value == off, off, np.clip(value + nudge, 1e-9, 1))
    order = given.pop("filter_order", order)
    if order == "temperature_last":
        first = reference.probs(logits, **given | {"temperature": 1})
        logits = np.where(first > 0, logits, np.float32(-np.inf))
        given, order = given | {"top_k": 0, "top_p": 1, "min_p": 0}, "top_k_first"
    return reference.probs(logits, **given, filter_order=order)


def _mismatch(tokens: np.ndarray, probs: np.ndarray, test: Test) -> Mismatch | None:
    for row, each in enumerate(tokens):
        if probs[row].any() and (found := test(each, probs[row])):
            prefix = f"row {row}: " if len(tokens) > 1 else ""
            return found._replace(message=prefix + found.message)
    return None


def _explain(
    example: Example, tokens: np.ndarray, orders: list[str], test: Test
) -> tuple[list[str], bool]:
    """Which of `orders` explain the tokens, and whether that takes a rounded cut."""
    for nudges in [0.0], [-_ROUNDING[example.dtype], _ROUNDING[example.dtype]]:
        fitting = [
            order
            for order in orders
            if any(not _mismatch(tokens, expected(example, order, x), test) for x in nudges)
        ]
        if fitting:
            return fitting, len(nudges) > 1
    return [], False


def judge(probe: Probe, example: Example, test: Test, draws: int) -> bool:
    """Raise `Wrong`, with a shrunk input, unless a convention explains the sampler's draws.

    Returns whether a cut fell the other way through rounding.
    """
    try:
        tokens = probe.draw(example, draws)
    except Raised as raised:
        raise shrink(raised, lambda smaller: _try(probe, smaller, None, draws), _fair) from raised
    orders, rounded = _explain(example, tokens, probe.orders, test)
    if orders:
        probe.orders = orders
        return rounded
    found = _mismatch(tokens, expected(example, probe.orders[0]), test)
    assert found is not None
    wrong = shrink(
        Wrong(found.message, example),
        lambda smaller: _try(probe, smaller, test, found.draws),
        _fair,
    )
    others, _ = _explain(example, tokens, list(FILTER_ORDERS), test)
    if len(others) == 1:
        raise Wrong(f"{wrong}. The filter_order {others[0]!r} would explain it", wrong.example)
    raise wrong


def _try(probe: Probe, example: Example, test: Test | None, draws: int) -> Wrong | None:
    """What goes wrong with `example`: an exception if there is no `test`, and else a mismatch."""
    try:
        tokens = probe.draw(example, draws if test else 1)
    except Raised as raised:
        return None if test else raised
    if not test or _explain(example, tokens, probe.orders, test)[0]:
        return None
    found = _mismatch(tokens, expected(example, probe.orders[0]), test)
    return Wrong(found.message, example) if found else None


def shrink(
    wrong: Wrong,
    attempt: Callable[[Example], Wrong | None],
    candidates: Callable[[Example], Iterator[Example]],
) -> Wrong:
    deadline = time.monotonic() + _SHRINK_S
    while True:
        for smaller in candidates(wrong.example):
            if time.monotonic() > deadline:
                return wrong
            if found := attempt(smaller):
                wrong = found
                break
        else:
            return wrong


def _fair(example: Example) -> Iterator[Example]:
    return (smaller for smaller in _smaller(example) if _is_fair(smaller, example))


def _is_fair(smaller: Example, original: Example) -> bool:
    """Whether it is a valid input that brings no new ties, which conventions decide."""

    def ties(example: Example) -> int:
        ordered = np.sort(example.logits)
        return int((np.isfinite(ordered[:, 1:]) & (ordered[:, 1:] == ordered[:, :-1])).sum())

    with contextlib.suppress(ValueError):
        return bool(expected(smaller, "top_k_first").any(1).all()) and ties(smaller) <= ties(
            original
        )
    return False


def _smaller(example: Example) -> Iterator[Example]:
    logits, parameters = example.logits, example.parameters

    def changed(**changes: Any) -> Example:
        return dataclasses.replace(example, **changes)

    for rows in subsets(len(logits)):
        own = {name: x[rows] if isinstance(x, np.ndarray) else x for name, x in parameters.items()}
        yield changed(logits=logits[rows], parameters=own)
    for dropped in parameters:
        yield changed(parameters={name: x for name, x in parameters.items() if name != dropped})
    if np.any((k := parameters.get("top_k", 0)) > 1):
        for less in k - (k > 1) * (k // 2), k - (k > 1):
            yield changed(parameters=parameters | {"top_k": less})
    if isinstance(p := parameters.get("top_p"), float) and p < 0.8:
        yield changed(parameters=parameters | {"top_p": 0.8})  # a larger share needs fewer tokens
    for tokens in subsets(logits.shape[1]):
        yield changed(logits=logits[:, tokens])
    for digits in 0, 1:
        if (logits.round(digits) != logits).any():
            yield changed(logits=logits.round(digits))


def subsets(size: int) -> Iterator[np.ndarray]:
    """All of `size` items but a half, then but a quarter, and so on."""
    span = size // 2
    while span >= max(1, size // 32):
        for start in reversed(range(0, size, span)):
            yield np.r_[:start, min(start + span, size) : size]
        span //= 2
