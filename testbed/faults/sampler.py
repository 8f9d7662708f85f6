"""Wrong samplers. Each is the built-in one with one mistake, and gets NumPy arrays."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from testbed.checks.draws import Row, rows_of
from testbed.checks.rejection import draw_by_rejection, overrunning_uniform
from testbed.core.sampling import Array, SampleResult
from testbed.sampling import Sampler, reference
from testbed.sampling.arrays import HOST
from testbed.sampling.validation import EDITS, checked_call

_NO_LIMIT = 2**30


class SoundSampler:
    def __init__(self, backend: str) -> None:
        self.kernel = Sampler(backend)

    def __call__(self, logits: Array, **given: Any) -> SampleResult:
        return self.kernel.sample(logits, **given)

    def probs(self, logits: Array, **given: Any) -> Array:
        return self.kernel.probs(logits, **given)


def _rows(logits: Array, given: dict[str, Any]) -> Iterator[Row]:
    return rows_of(checked_call(logits, given, HOST))


def _sources(given: dict[str, Any]) -> Array:
    return given.get("indices", np.arange(len(given["temperature"])))


def _uniform(given: dict[str, Any], row: int) -> float:
    return reference.uniform(int(given["seed"][row]), int(given["position"][row]))


class ReservesTooFewCounters(SoundSampler):
    """The draws of one seed lie `setting` counters apart, however many rounds each takes."""

    setting = 2

    def __call__(self, logits: Array, **given: Any) -> SampleResult:
        result = super().__call__(logits, **given)
        if result.rounds is None:
            return result
        # Up to the end of its reservation a row takes the same counters as in the kernel.
        for row in _rows(logits, given):
            if result.rounds[row.line] > self.setting:
                uniform = partial(overrunning_uniform, row.seed, row.position, self.setting)
                drawn = draw_by_rejection(row.edited, uniform, **row.filters)
                result.tokens[row.line], result.rounds[row.line] = drawn.token, drawn.rounds
        return result


class SkipsUnlikelyCrossings(SoundSampler):
    def __call__(self, logits: Array, **given: Any) -> SampleResult:
        result = super().__call__(logits, **given)
        for row, probs in enumerate(self.probs(logits, **given)):
            u = _uniform(given, row)
            if result.ok[row] and probs[result.tokens[row]] <= u:
                result.tokens[row], result.ok[row] = -1, False  # no other token crosses u
        return result


class WritesNoLimitIntoTopK(SoundSampler):
    def __call__(self, logits: Array, **given: Any) -> SampleResult:
        given["top_k"][given["top_k"] <= 0] = _NO_LIMIT
        return super().__call__(logits, **given)


class ReadsTopKAsFloat(SoundSampler):
    def probs(self, logits: Array, **given: Any) -> Array:
        limits = np.where(given["top_k"] > 0, given["top_k"], _NO_LIMIT).astype(np.int32)
        as_read = np.fmin(limits.view(np.float32), _NO_LIMIT).astype(np.int32)
        return super().probs(logits, **given | {"top_k": as_read})


class RestoresGreedyRows(SoundSampler):
    def __call__(self, logits: Array, **given: Any) -> SampleResult:
        result, greedy = super().__call__(logits, **given), given["temperature"] == 0
        restored = self.kernel(logits, **{name: given[name] for name in given.keys() - EDITS})
        for field, unedited in zip(result, restored, strict=True):
            if field is not None and unedited is not None:
                field[greedy] = unedited[greedy]
        return result


class ArgmaxNeverFails(SoundSampler):
    def __call__(self, logits: Array, **given: Any) -> SampleResult:
        result = super().__call__(logits, **given)
        for row in _rows(logits, given):
            if row.filters["temperature"] == 0:
                result.tokens[row.line], result.ok[row.line] = row.edited.argmax(), True
        return result


class LogprobsIgnoreIndices(SoundSampler):
    def __call__(self, logits: Array, **given: Any) -> SampleResult:
        result = super().__call__(logits, **given)
        if result.logprobs is None:
            return result
        rows = np.arange(len(result.tokens)) % len(logits)
        settings = given if given["logprobs"] == "processed" else {}
        probs = self.probs(logits, **settings | {"indices": rows})
        with np.errstate(divide="ignore"):
            logprobs = np.where(
                result.ok, np.log(probs[np.arange(len(rows)), result.tokens]), -np.inf
            )
        return result._replace(
            logprobs=np.where(rows == _sources(given), result.logprobs, logprobs)
        )
