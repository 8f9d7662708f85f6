"""Checks of how a sampler treats the rows of a batch, its inputs and its random streams."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from testbed.checks.sampler.draws import ROW, VOCAB, long_row
from testbed.checks.sampler.judging import expected
from testbed.checks.sampler.probe import (
    CONVENTION,
    PASSED,
    ROUNDING,
    SKIPPED,
    Example,
    Outcome,
    Probe,
    Raised,
    Wrong,
)
from testbed.checks.sampler.statistics import wrong_frequency
from testbed.sampling.arrays import library_of, to_numpy

_PATHS: list[dict[str, Any]] = [{}, {"temperature": 0.0}, {"top_k": 3}, {"top_p": 0.8}]
_STREAM_ROWS = 8192


def _certain(*tokens: int, vocab: int = VOCAB) -> np.ndarray:
    """Rows that must give these tokens."""
    return np.where(np.arange(vocab) == np.array(tokens)[:, None], 60, -np.arange(vocab) / 8)


def bad_rows(probe: Probe) -> Outcome:
    if probe.declared.bad_rows == "unsupported":
        return Outcome(SKIPPED, "it declares that it takes no such rows")
    one = np.arange(VOCAB) == 5
    kinds = [np.full(VOCAB, np.nan), np.where(one, np.nan, ROW), np.where(one, np.inf, ROW)]
    flagged, unflagged, reports = False, None, probe.declared.bad_rows == "flagged"
    for bad in *kinds, np.full(VOCAB, -np.inf):
        for filters in filter(probe.accepts, _PATHS):
            example = probe.example([*_certain(3), bad, *_certain(9)], **filters)
            out = probe.run(example)
            reports |= hasattr(probe.returned, "ok")
            if out.tokens[[0, 2]].tolist() != [3, 9] or not out.ok[[0, 2]].all():
                raise Wrong(f"row 1 spoils the others: tokens {out.tokens.tolist()}", example)
            if out.ok[1] and not 0 <= out.tokens[1] < VOCAB:
                raise Wrong(f"row 1 gives token {out.tokens[1]}, outside the vocabulary", example)
            if np.isnan(bad).any() or reports:
                flagged |= not out.ok[1]
                unflagged = unflagged or (example if out.ok[1] else None)
    if unflagged is None:
        return Outcome(PASSED, "a row with NaN fails alone")
    if reports or (flagged and probe.declared.bad_rows is None):
        raise Wrong("it flags failed rows, but passes row 1 as sound", unflagged)
    return Outcome(CONVENTION, "a bad row harms no other, but gives a token with no flag")


def strides(probe: Probe) -> Outcome:
    rows = _certain(3, 9, 0)
    # How to lay the rows out among decoys, and how to view them there.
    layouts: dict[str, tuple[np.ndarray, Callable[[Any], Any]]] = {
        "the first columns of a wider array": (
            np.pad(rows, ((0, 0), (0, 3)), constant_values=99),
            lambda x: x[:, :VOCAB],
        ),
        "the last columns of a wider array": (
            np.pad(rows, ((0, 0), (1, 0)), constant_values=99),
            lambda x: x[:, 1:],
        ),
        "every second row": (np.insert(rows, [1, 2], ROW, axis=0), lambda x: x[::2]),
        "every second column": (np.insert(rows, range(1, VOCAB), 99, axis=1), lambda x: x[:, ::2]),
        "a transposed array": (rows.T.copy(), lambda x: x.T),
    }
    refused = set()
    for layout, (stored, view) in layouts.items():
        for filters in filter(probe.accepts, _PATHS):
            example = probe.example(rows, **filters)
            probe.run(example)  # an exception here is no refusal of a layout
            logits = view(probe.convert(probe.example(stored))[0])
            try:
                tokens = probe.call(example, logits, probe.convert(example)[1]).tokens.tolist()
            except Raised:
                refused.add(layout)
                continue
            if tokens != [3, 9, 0]:
                raise Wrong(f"given as {layout}, it gives {tokens} for [3, 9, 0]", example)
    if refused:
        return Outcome(CONVENTION, f"it raises an error for {', '.join(sorted(refused))}")
    return Outcome(PASSED, f"{len(layouts)} layouts")


def inputs_unchanged(probe: Probe) -> Outcome:
    history = np.array([[7, 1], [2, 2]])
    settings: list[dict[str, Any]] = [
        *_PATHS,
        {"temperature": 0.7},
        {"min_p": 0.3},
        {"temperature": np.array([0, 0.7], np.float32)},
        *({"top_k": np.array([0, VOCAB + 9], dtype)} for dtype in (np.int32, np.int64)),
        {"top_p": np.array([1, 0.5], np.float32)},
        {"min_p": np.array([0, 0.5], np.float32)},
        {"position": np.array([3, 4])},
        {"logit_bias": {7: -3.0}},
        {"allowed_bitmask": np.array([[5], [6]], np.int32)},
        {"history": history, "repetition_penalty": 1.5},
        {"history": history, "no_repeat_ngram_size": 1},
    ]
    for parameters in filter(probe.accepts, settings):
        for dtype in probe.declared.dtypes:
            example = Example(np.array([ROW, -ROW]), parameters, dtype)
            logits, arguments = probe.convert(example)
            arrays = {"logits": logits} | {
                k: x for k, x in arguments.items() if library_of(x.__class__)
            }
            before = {name: to_numpy(array).tobytes() for name, array in arrays.items()}
            probe.call(example, logits, arguments)
            for name, array in arrays.items():
                if to_numpy(array).tobytes() != before[name]:
                    raise Wrong(f"it writes to the caller's {name}", example)
    return Outcome(PASSED, "no array is written to")


def _pairs_of_streams(probe: Probe) -> Iterator[tuple[str, dict[str, Any], dict[str, Any]]]:
    takes, per_row, seed = probe.sampler.takes, probe.sampler.takes_per_row, probe.new_seed()
    counting = np.arange(_STREAM_ROWS)
    if not takes("seed"):
        yield "two calls", {}, {}
        return
    yield "two seeds", {"seed": seed}, {"seed": seed + 1}
    if takes("position"):
        yield "two steps", {"seed": seed, "position": 0}, {"seed": seed, "position": 1}
    if not per_row("seed"):
        return
    seeds = seed + 2 * counting
    yield "two seeds of a row", {"seed": seeds}, {"seed": seeds + 1}
    yield "seeds that differ only past 32 bits", {"seed": seeds}, {"seed": seeds + (1 << 32)}
    if takes("position"):
        yield "two steps of a row", {"seed": seeds, "position": 7}, {"seed": seeds, "position": 8}
        yield (
            "a row's next step and the next seed",
            {"seed": seeds, "position": 1},
            {"seed": seeds + 1, "position": 0},
        )


def independence(probe: Probe) -> Outcome:
    if probe.sampler.takes("uniforms") and not probe.sampler.takes("seed"):
        return Outcome(SKIPPED, "it has no generator: the caller gives uniforms")
    # Four tokens of equal weight, so that each pair of draws has probability 1/16.
    rows = np.tile(np.where(np.arange(VOCAB) < 4, 0, -np.inf), (_STREAM_ROWS, 1))
    for filters in filter(probe.accepts, [{}, {"top_p": 0.9}]):
        for what, first, second in _pairs_of_streams(probe):
            example = probe.example(rows, **filters, **first)
            a, b = (
                probe.run(example).tokens,
                probe.run(probe.example(rows, **filters, **second)).tokens,
            )
            if "seed" in first and (probe.run(example).tokens != a).any():
                raise Wrong("the same seed gives other tokens in a second call", example)
            half = _STREAM_ROWS // 2
            pairs = [("neighbouring rows", a[::2], a[1::2]), ("distant rows", a[:half], a[half:])]
            pairs.append((what, a, b))
            if not np.ndim(first.get("seed", 0)):
                pairs.append((f"neighbouring rows of {what}", a[1::2], b[::2]))
            for between, x, y in pairs:
                if wrong_frequency(4 * x + y, np.full(16, 1 / 16)):
                    shown = {k: v[:2] if np.ndim(v) else v for k, v in example.parameters.items()}
                    raise Wrong(
                        f"the draws of {between} are not independent and uniform: they agree "
                        f"{np.mean(x == y):.1%} of the time, where chance gives 25%",
                        probe.example(rows[:2], **shown),
                    )
    return Outcome(PASSED, "of rows, steps and seeds")


def batch_invariance(probe: Probe) -> Outcome:
    source = next(filter(probe.sampler.takes_per_row, ["seed", "uniforms"]), None)
    if source is None:
        return Outcome(SKIPPED, "it takes no seed for each row")
    differing = compared = 0
    smallest: tuple[str, Example] | None = None
    for row in ROW, ROW.round(), np.where(long_row() > 0, 1, long_row()):
        logits = np.array([np.roll(row, shift) for shift in range(256)])
        for filters in filter(probe.accepts, _PATHS):
            random = probe.fresh_randomness(256).get(source, probe.rng.random(256))
            alone = [
                probe.run(
                    probe.example(logits[i], **filters, **{source: random[i : i + 1]})
                ).tokens[0]
                for i in range(16)
            ]
            for size in 2, 8, 16, 256:
                order = np.arange(size)[::-1]
                example = probe.example(logits[order], **filters, **{source: random[order]})
                tokens = probe.run(example).tokens[::-1][:16]
                wrong = np.flatnonzero(tokens != alone[:size])
                differing, compared = differing + len(wrong), compared + len(tokens)
                if len(wrong) and (not smallest or example.logits.size < smallest[1].logits.size):
                    i = wrong[0]
                    smallest = (
                        f"row {size - 1 - i} gives {tokens[i]}, but {alone[i]} alone",
                        example,
                    )
    if smallest is None:
        return Outcome(PASSED, "alone and in batches of 2 to 256")
    message = f"{smallest[0]} ({differing} of {compared} draws differ)"
    if not probe.declared.batch_invariant:
        return Outcome(CONVENTION, f"as it declares, a row's place matters: {message}")
    if differing == 1:
        return Outcome(ROUNDING, message, smallest[1])
    raise Wrong(message, smallest[1])


def indices_and_logprobs(probe: Probe) -> Outcome:
    indices = {"indices": np.array([2, 0, 2, 1])}
    settings: list[dict[str, Any]] = [indices, {"logprobs": "raw"}, {"logprobs": "processed"}]
    settings += [indices | each for each in settings[1:]]
    accepted = list(filter(probe.accepts, settings))
    filters = {
        name: x for name, x in [("temperature", 0.7), ("top_k", 3)] if probe.accepts({name: x})
    }
    for parameters in accepted:
        example = probe.example([ROW, -2 * ROW, np.roll(ROW, 1) / 2], **filters, **parameters)
        out, probs = probe.run(example), expected(example, "top_k_first")
        drawn = np.arange(len(probs)), out.tokens.clip(0, VOCAB - 1)
        if not (probs[drawn] > 0).all():
            raise Wrong(f"tokens {out.tokens.tolist()} are not from the rows asked for", example)
        if parameters.get("logprobs") == "raw":
            probs = expected(dataclasses.replace(example, parameters=parameters), "top_k_first")
        right = np.log(probs[drawn])
        if "logprobs" in parameters and (
            out.logprobs is None or not np.allclose(out.logprobs, right, atol=1e-3)
        ):
            raise Wrong(f"tokens {out.tokens} have logprobs {right}, not {out.logprobs}", example)
    if not accepted:
        return Outcome(SKIPPED, "it takes neither")
    return Outcome(PASSED, f"{len(accepted)} settings")
