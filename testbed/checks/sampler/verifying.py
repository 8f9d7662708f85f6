"""Checks of a verifier of draft tokens: whatever the drafts, its tokens follow the target's logits.

An example's logits have a row for each place. Its parameters hold either `draft_logits`, from which
we draw fresh drafts, or fixed `draft_tokens`. Where a row of the output ends early we draw the rest
ourselves, as later steps would, so the test does not depend on how a verifier decides to stop.
"""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np

from testbed.checks.sampler.draws import ROW, VOCAB, long_row
from testbed.checks.sampler.judging import shrink, subsets
from testbed.checks.sampler.probe import (
    CONVENTION,
    LOGITS_A_CALL,
    PASSED,
    ROWS_A_CALL,
    SKIPPED,
    Example,
    Outcome,
    Probe,
    Wrong,
)
from testbed.checks.sampler.statistics import Mismatch, smallest_bias, wrong_frequency
from testbed.sampling import reference
from testbed.sampling.arrays import narrow

_DRAWS = 4000
_TARGET = np.stack([np.roll(ROW, shift) for shift in (0, 5, 11)])
# Close to the target, so that later places are reached, but both over and under it.
_DRAFTED = _TARGET[:2] + np.stack([np.roll(ROW, shift) for shift in (3, 7)]) / 2
_BEST = _TARGET.argmax(1)[:2]
_FILTERS: list[dict[str, Any]] = [
    {"temperature": 0.5},
    {"top_k": 5},
    {"top_p": 0.8},
    {"min_p": 0.3},
]


def with_draft_logits(probe: Probe) -> Outcome:
    if not probe.sampler.takes("draft_logits"):
        return Outcome(SKIPPED, "it takes no draft_logits")
    _judge(probe, probe.example(_TARGET, draft_logits=_DRAFTED), probe.draws)
    for filters in filter(probe.accepts, _FILTERS):
        _judge(probe, probe.example(_TARGET, draft_logits=_DRAFTED, **filters), probe.draws // 4)
    apart = [np.where(np.arange(VOCAB) % n, x, -np.inf) for n, x in [(3, _TARGET), (4, _DRAFTED)]]
    long = np.stack([long_row()] * 3)
    for target, drafted in apart, (_TARGET, _TARGET[:2]), (long, long[:2] / 2):
        _judge(probe, probe.example(target, draft_logits=drafted.astype(np.float32)), _DRAWS)
    return _power(probe)


def without_draft_logits(probe: Probe) -> Outcome:
    if probe.sampler.requires("draft_logits"):
        return Outcome(SKIPPED, "it needs draft_logits")
    _judge(probe, probe.example(2 * _TARGET, draft_tokens=_BEST), probe.draws)
    for filters in filter(probe.accepts, _FILTERS):
        _judge(probe, probe.example(_TARGET, draft_tokens=_BEST, **filters), probe.draws // 4)
        _judge(probe, probe.example(_TARGET, draft_tokens=_TARGET.argmin(1)[:2], **filters), _DRAWS)
    return _power(probe)


def _power(probe: Probe) -> Outcome:
    bias = smallest_bias(probe.draws)
    return Outcome(PASSED, f"would find an error of {bias:.3f} in a probability 99 times in 100")


def acceptance(probe: Probe) -> Outcome:
    """A verifier that rejects too much is still right, but makes speculation useless."""
    if not probe.sampler.takes("draft_logits"):
        return Outcome(SKIPPED, "it takes no draft_logits")
    example = probe.example(_TARGET[:2], draft_logits=_DRAFTED[:1])
    most = np.minimum(_targets(example)[0], _drafters(example)[0]).sum()
    accepted = _verify(probe, example, probe.draws // 4)[:, 1] >= 0
    rates = f"it accepts {accepted.mean():.3f} of drafts, and min(1, p / q) accepts {most:.3f}"
    if not wrong_frequency(accepted.astype(int), np.array([1 - most, most])):
        return Outcome(PASSED, rates)
    if accepted.mean() > most:
        raise Wrong(f"{rates}, which is the most that keeps the distribution", example)
    return Outcome(CONVENTION, rates, example)


def greedy(probe: Probe) -> Outcome:
    if not probe.sampler.takes("temperature") or probe.sampler.requires("draft_logits"):
        return Outcome(SKIPPED, "it takes no temperature, or needs draft_logits")
    for wrong_at in range(3):
        drafts = (_BEST + (np.arange(2) == wrong_at)) % VOCAB
        example = probe.example(_TARGET, draft_tokens=drafts, temperature=0.0)
        wanted = np.where(np.arange(3) <= wrong_at, _TARGET.argmax(1), -1)
        for tokens in _verify(probe, example, 16):
            if (tokens != wanted).any():
                raise Wrong(f"it gives {tokens.tolist()}, not {wanted.tolist()}", example)
    return Outcome(PASSED, "it accepts the drafts that are best tokens, and no others")


def grown_history(probe: Probe) -> Outcome:
    settings: list[dict[str, Any]] = [
        {"repetition_penalty": 3.0},
        {"presence_penalty": 1.5},
        {"frequency_penalty": 1.0},
        {"no_repeat_ngram_size": 1},
    ]
    accepted = [each for each in settings if probe.sampler.takes("history", *each)]
    if not accepted or probe.sampler.requires("draft_logits"):
        return Outcome(SKIPPED, "it takes no penalty, or needs draft_logits")
    for each in accepted:
        given = {"history": np.array([1, 14]), "draft_tokens": np.array([7, 2]), **each}
        _judge(probe, probe.example([2 * ROW] * 3, **given), probe.draws // 4)
    return Outcome(PASSED, f"{len(accepted)} settings count the accepted drafts")


def _targets(example: Example) -> np.ndarray:
    given = {name: x for name, x in example.parameters.items() if not name.startswith("draft_")}
    if "history" in given:
        history, drafts = given["history"], example.parameters["draft_tokens"]
        given["history"] = [[*history, *drafts[:place]] for place in range(len(example.logits))]
    return reference.probs(example.logits, **given)


def _drafters(example: Example) -> np.ndarray:
    given = example.parameters
    return reference.probs(given["draft_logits"], temperature=given.get("temperature", 1.0))


def _draw(probe: Probe, distributions: np.ndarray, rows: int) -> np.ndarray:
    return np.stack([probe.rng.choice(len(p), rows, p=p) for p in distributions], axis=1)


def _verify(probe: Probe, example: Example, draws: int) -> np.ndarray:
    """[draws, places] tokens padded with -1, each row being accepted drafts and one token more."""
    sampler, (places, vocab) = probe.sampler, example.logits.shape
    calls = -(-draws // max(1, min(LOGITS_A_CALL // example.logits.size, ROWS_A_CALL)))
    rows, results = -(-draws // calls), []

    def repeated(values: Any, dtype: str = "") -> Any:
        if not isinstance(values, np.ndarray):
            return values
        values = narrow(values, dtype) if dtype else values
        return sampler.convert(np.repeat(values[None], rows, axis=0), dtype)

    for _ in range(calls):
        given = example.parameters
        if "draft_logits" in given:
            drafts = _draw(probe, _drafters(example), rows)
        else:
            drafts = np.tile(given["draft_tokens"], (rows, 1))
        arguments = {
            name: repeated(x, example.dtype if name == "draft_logits" else "")
            for name, x in given.items()
        }
        fresh = probe.fresh_randomness(rows) | {"draft_tokens": drafts.astype(np.int32)}
        arguments |= {name: sampler.convert(x) for name, x in fresh.items()}
        with probe.reporting(example):
            returned = sampler.call(repeated(example.logits, example.dtype), arguments)
            tokens = sampler.verified(returned, rows, places)
        goes_on = tokens[:, 1:] >= 0
        sound = (tokens[:, 0] >= 0) & (tokens < vocab).all(1)
        sound &= (~goes_on | (tokens[:, :-1] == drafts)).all(1)
        if not sound.all():
            row = sound.argmin()
            message = f"for the drafts {drafts[row].tolist()} it gives {tokens[row].tolist()}"
            raise Wrong(f"{message}, which is not some of them, one more token, and -1", example)
        results.append(tokens)
    return np.concatenate(results)


def _mismatch(probe: Probe, example: Example, draws: int) -> Mismatch | None:
    targets, tokens = _targets(example), _verify(probe, example, draws)
    tokens = np.where(tokens >= 0, tokens, _draw(probe, targets, len(tokens)))
    for place, probs in enumerate(targets):
        if found := wrong_frequency(tokens[:, place], probs):
            return found._replace(message=f"place {place}: {found.message}")
    vocab = targets.shape[1]
    for place in range(1, len(targets) if vocab <= VOCAB else 0):
        pairs = tokens[:, place - 1] * vocab + tokens[:, place]
        if found := wrong_frequency(
            pairs, np.outer(*targets[place - 1 : place + 1]).ravel(), "pair"
        ):
            message = f"the token at place {place} depends on the one before: {found.message}"
            return found._replace(message=message)
    return None


def _judge(probe: Probe, example: Example, draws: int) -> None:
    def attempt(smaller: Example) -> Wrong | None:
        with contextlib.suppress(Wrong):  # another fault is not the one being shrunk
            if _is_valid(smaller) and (again := _mismatch(probe, smaller, draws)):
                return Wrong(again.message, smaller)
        return None

    if found := _mismatch(probe, example, draws):
        raise shrink(Wrong(found.message, example), attempt, _smaller)


def _is_valid(example: Example) -> bool:
    rows = [
        _targets(example),
        *([_drafters(example)] if "draft_logits" in example.parameters else []),
    ]
    return all(each.any(1).all() for each in rows)


def _smaller(example: Example) -> Iterator[Example]:
    logits, given = example.logits, example.parameters
    key = "draft_logits" if "draft_logits" in given else "draft_tokens"

    def changed(logits: np.ndarray, parameters: dict[str, Any]) -> Example:
        return dataclasses.replace(example, logits=logits, parameters=parameters)

    for places in (slice(-1), slice(1, None)) if len(logits) > 2 else ():
        yield changed(logits[places], given | {key: given[key][places]})
    for dropped in sorted(given.keys() - {key, "history"}):
        yield changed(logits, {name: x for name, x in given.items() if name != dropped})
    for tokens in subsets(logits.shape[1]) if key == "draft_logits" else ():
        yield changed(logits[:, tokens], given | {key: given[key][:, tokens]})
