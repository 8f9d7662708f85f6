"""Checks of which tokens a sampler draws, and how often."""

import dataclasses
import time
from typing import Any

import numpy as np

from testbed.checks.sampler.judging import expected, judge
from testbed.checks.sampler.probe import (
    CONVENTION,
    PASSED,
    ROUNDING,
    SKIPPED,
    Example,
    Outcome,
    Probe,
    Wrong,
)
from testbed.checks.sampler.statistics import (
    draws_to_see,
    smallest_bias,
    wrong_frequency,
    wrong_support,
)

# Few vocabulary sizes are used, since some samplers compile a kernel for each.
VOCAB, LONG_VOCAB = 16, 4099
# Distinct in bfloat16 too, of both signs, and flat enough that every token is often drawn.
ROW = np.array([3, -5, 9, -1, 6, -8, 0, 12, -3, 4, -7, 8, 1, -4, 10, -2], np.float32) / 8
_DRAWS = 4000
_LARGEST_U = 1 - 2.0**-53
_DEEP_TAIL_S = 10.0
_FILTERS: list[dict[str, Any]] = [
    {},
    {"temperature": 0.0},
    *({"top_k": k} for k in (1, 2, 5, VOCAB - 1, VOCAB, VOCAB + 9, 0, -1)),
    *({"top_p": p} for p in (1e-6, 0.25, 0.5, 0.8, 0.9, 0.97)),
    *({"min_p": p} for p in (0.2, 0.65, 0.95)),
    {"temperature": 0.5, "top_p": 0.75},
    {"temperature": 2.0, "min_p": 0.5},
    {"top_k": 6, "top_p": 0.6},
    {"top_k": 3, "top_p": 0.95},
    {"top_p": 0.7, "min_p": 0.4},
    {"top_k": 6, "top_p": 0.6, "filter_order": "joint"},
    {"top_k": 6, "top_p": 0.6, "filter_order": "top_k_first"},
]


def long_row() -> np.ndarray:
    """ROW's logits at the edges of tiles and of the row, over a low background."""
    row = np.linspace(-60, -40, LONG_VOCAB, dtype=np.float32)
    row[[0, 1, 31, 32, 255, 256, 1023, 4098, 1024, 1025, 2047, 2048, 3000, 4095, 4096, 4097]] = ROW
    return row


def kept_set(probe: Probe) -> Outcome:
    masked = np.where(np.arange(VOCAB) % 4 == 1, ROW, -np.inf)
    examples = [probe.example(ROW, **filters) for filters in _FILTERS]
    for filters in {}, {"temperature": 0.0}, {"top_k": 6}, {"top_p": 0.8}, {"min_p": 0.3}:
        examples += [probe.example(row, **filters) for row in (masked, long_row())]
        examples += [Example(ROW[None], filters, dtype) for dtype in probe.declared.dtypes]
        if probe.dtype == "float32":  # where exp overflows, or underflows, unless it is shifted
            examples += [probe.example(ROW + shift, **filters) for shift in (-1000, 1000)]
    examples += _mixed_batches(probe)
    examples += [probe.example(ROW, top_p=p) for p in _near_cuts()]
    examples = [each for each in examples if probe.accepts(each.parameters)]
    rounded = [
        each
        for each in examples
        if judge(probe, each, wrong_support, _DRAWS if each.logits.shape[1] == VOCAB else 1000)
    ]
    if probe.orders[0] != "top_k_first":
        return Outcome(CONVENTION, f"its filter order is {probe.orders[0]!r}")
    if rounded:
        return Outcome(ROUNDING, "a cut within rounding of a token fell the other way", rounded[0])
    return Outcome(PASSED, f"{len(examples)} inputs")


def _near_cuts() -> list[float]:
    """Values of top-p just short of the mass of the best five tokens, and just past it."""
    mass = np.sort(expected(Example(ROW[None], {}), "top_k_first")[0])[-5:].sum()
    return [round(float(mass + gap), 7) for gap in (-1e-3, 1e-3, -3e-6, 3e-6)]


def _mixed_batches(probe: Probe) -> list[Example]:
    settings = {
        "temperature": np.array([1, 0, 0.5, 2], np.float32),
        "top_k": np.array([0, 9, 2, 5], np.int32),
        "top_p": np.array([0.5, 0.9, 1, 0.7], np.float32),
        "min_p": np.array([0, 0.6, 0, 0.3], np.float32),
    }
    own = {name: values for name, values in settings.items() if probe.sampler.takes_per_row(name)}
    rows = [np.roll(ROW, shift) for shift in range(4)]
    return [probe.example(rows, **{name: own[name]}) for name in own] + [probe.example(rows, **own)]


def distribution(probe: Probe) -> Outcome:
    settings: list[dict[str, Any]] = [
        {"temperature": 0.7},
        {"temperature": 1.8, "top_k": 7},
        {"top_p": 0.8},
        {"min_p": 0.3},
    ]
    judge(probe, probe.example(2 * ROW), wrong_frequency, probe.draws)
    for filters in filter(probe.accepts, settings):
        judge(probe, probe.example(ROW, **filters), wrong_frequency, probe.draws // 4)
    judge(probe, probe.example(long_row()), wrong_frequency, _DRAWS)
    plain, filtered = smallest_bias(probe.draws), smallest_bias(probe.draws // 4)
    return Outcome(
        PASSED,
        f"would find an error of {plain:.3f} in a probability "
        f"({filtered:.3f} under temperature or a filter) 99 times in 100",
    )


def _tail(probe: Probe, vocab: int, weight: float, **filters: Any) -> tuple[Example, float]:
    """One logit 0 before many tokens of this weight; and the share of the mass that they hold."""
    example = probe.example(np.r_[0, np.full(vocab - 1, np.log(weight))], **filters)
    return example, 1 - expected(example, "top_k_first")[0, 0]


def tails(probe: Probe) -> Outcome:
    for vocab, weight in (VOCAB, 1e-3), (LONG_VOCAB, 2e-5), (1 << 14, 1e-6):
        example, share = _tail(probe, vocab, weight)
        judge(probe, example, wrong_frequency, 2 * draws_to_see(share))
    # Each of these tokens is lost when it is added to the best one in float32.
    example, share = _tail(probe, 1 << 17, 4e-8)
    if probe.sampler.takes("uniforms"):
        aimed = dataclasses.replace(example, parameters={"uniforms": np.array([1 - share / 2])})
        reached = 0.4 < probe.run(aimed).tokens[0] / (1 << 17) < 0.6
    else:
        probe.draw(example, 16)  # it may compile
        started = time.monotonic()
        probe.draw(example, 16)
        draws = draws_to_see(share)
        if (time.monotonic() - started) * draws / 16 > _DEEP_TAIL_S:
            return Outcome(PASSED, "down to 1e-6 of the best token; too slow to probe deeper")
        reached = (
            wrong_frequency(probe.draw(example, draws)[0], expected(example, "joint")[0]) is None
        )
    if not reached:
        message = f"tokens at 4e-8 of the best, which hold {share:.2%} here, are lost as in float32"
        return Outcome(ROUNDING, message, example)
    return Outcome(PASSED, "down to 4e-8 of the best token")


def ties(probe: Probe) -> Outcome:
    row = np.full(VOCAB, -9, np.float32)
    row[[1, 2, 6, 11, 13]] = 2, 3, 2, 2, 2
    long = np.where(long_row() > 0.6, 2, long_row())
    examples = [
        probe.example(row, top_k=3),
        probe.example(long, top_k=2),
        probe.example(row, top_p=0.6),
        probe.example(row.clip(max=2), temperature=0.0),
        probe.example(row.clip(max=2), top_k=1),
    ]
    seen: dict[str, set[str]] = {}
    for example in examples:
        if probe.accepts(example.parameters):
            name = next(iter(example.parameters)).replace("temperature", "greedy")
            rule = _tie_rule(probe, example)
            seen.setdefault(rule, set()).add(name)
            declared = probe.declared.ties
            binding = declared == "lowest_id" or (declared == "keep_all" and name == "top_k")
            if binding and rule != declared:
                raise Wrong(f"it declares ties={declared!r}, but does {rule!r}", example)
    if not seen:
        return Outcome(SKIPPED, "it takes no filter")
    if set(seen) == {"lowest_id"}:
        return Outcome(PASSED, "the lowest ids stay")
    rules = [f"{rule} for {', '.join(sorted(names))}" for rule, names in seen.items()]
    return Outcome(CONVENTION, "; ".join(rules))


def _tie_rule(probe: Probe, example: Example) -> str:
    logits, ours = example.logits[0], expected(example, "top_k_first")[0] > 0
    drawn = np.unique(probe.draw(example, 1000))
    better, tied = logits > logits[ours].min(), logits == logits[ours].min()
    theirs = np.isin(np.arange(len(logits)), drawn)
    if (
        len(drawn) < ours.sum()
        or len(drawn) != (theirs & (better | tied)).sum()
        or not theirs[better].all()
    ):
        raise Wrong(
            f"it draws {drawn.tolist()[:20]}, which no tie rule gives: "
            f"with the lowest ids the kept set is {np.flatnonzero(ours).tolist()}",
            example,
        )
    return "lowest_id" if (theirs == ours).all() else "keep_all" if theirs[tied].all() else "any"


def given_uniforms(probe: Probe) -> Outcome:
    if not probe.sampler.takes("uniforms"):
        return Outcome(SKIPPED, "it takes no uniforms")
    for row in np.r_[-np.inf, ROW[2:], -np.inf], np.r_[-np.inf, long_row()[2:], -np.inf]:
        for u in 0.0, _LARGEST_U:
            example = probe.example(row, uniforms=np.array([u]))
            token = probe.run(example).tokens[0]
            if not 0 < token < len(row) - 1:
                raise Wrong(f"it gives {token}, which is not a token with weight", example)
    probs = expected(probe.example(ROW), "top_k_first")[0]
    for order, tokens in ("id", np.arange(VOCAB)), ("rank", np.argsort(-probs)):
        middles = probs[tokens].cumsum() - probs[tokens] / 2
        example = probe.example([ROW] * VOCAB, uniforms=middles)
        if (probe.run(example).tokens == tokens).all():
            return Outcome(
                PASSED if order == "id" else CONVENTION, f"an inverse CDF in {order} order"
            )
    raise Wrong("its tokens are no inverse CDF, in id order or in rank order", example)


def edits(probe: Probe) -> Outcome:
    history = {"history": np.array([[7, 1, 14, 2, 2, 7, 14, 7]])}
    settings: list[dict[str, Any]] = [
        {"logit_bias": {7: -3.0, 5: 2.75}},
        {"allowed_bitmask": np.array([[0b0101_0011_0100_1110]], np.int32)},
        {**history, "repetition_penalty": 2.5},
        {**history, "presence_penalty": 1.0},
        {**history, "frequency_penalty": 0.5},
        {**history, "presence_penalty": 1.0, "prompt_len": 4},
        {**history, "no_repeat_ngram_size": 1},
        {**history, "no_repeat_ngram_size": 2},
        {**history, "bad_words": [[14, 7, 2], [2, 7, 11], [6]]},
        {**history, "min_tokens": 9, "end_tokens": [7]},
        {**history, "min_tokens": 8, "end_tokens": [7]},
    ]
    accepted = list(filter(probe.accepts, settings))
    for each in accepted:
        for more in filter(probe.accepts, [{}, {"temperature": 0.0}, {"temperature": 0.5}]):
            judge(probe, probe.example(ROW, **each, **more), wrong_frequency, _DRAWS)
    if not accepted:
        return Outcome(SKIPPED, "it takes no bias, penalty or ban")
    return Outcome(PASSED, f"{len(accepted)} settings, sampled and greedy")
