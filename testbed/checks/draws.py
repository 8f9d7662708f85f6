"""Judges each call of a sampler against the float64 reference, row by row."""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from testbed.checks.rejection import draw_by_rejection, overrunning_uniform
from testbed.core.errors import InvariantError
from testbed.core.events import AttemptStarted
from testbed.core.sampling import Array, SampleCall, SampleResult
from testbed.sampling import reference
from testbed.sampling.arrays import HOST
from testbed.sampling.validation import checked_call

_SLACK = 2e-5  # in probability, and at the boundaries of top-p and min-p
_LOGPROB_SLACK = 1e-3
_OUTSIDE_SLACK = 1e-3  # for a sampler that may add up in float32
_FILTERS = ("temperature", "top_k", "top_p", "min_p")

Problem = tuple[str, str]  # an invariant, and how it broke


class Row(NamedTuple):
    line: int
    raw: np.ndarray
    edited: np.ndarray
    filters: dict[str, Any]
    seed: int
    position: int

    def widened(self, slack: float, **changes: Any) -> "Row":
        filters = self.filters | changes
        if filters["top_p"] < 1:
            filters["top_p"] += slack
        filters["min_p"] = min(filters["min_p"] * (1 - slack), 1)
        return self._replace(filters=filters)

    def probs(self) -> np.ndarray:
        return reference.row_probs(self.edited, **self.filters)


class DrawChecks:
    def __init__(self) -> None:
        self._ids: dict[int, str] = {}  # by seed

    def on_attempt_started(self, event: AttemptStarted) -> None:
        self._ids.update({request.seed: request.source.id for request in event.requests})

    def sample(self, sampler: Any, exact: bool, logits: Array, **given: Any) -> SampleResult:
        """Call `sampler` on NumPy arrays with a seed a row. If it is not `exact`, it may have its
        own random numbers, order of filters and rule for ties."""
        inputs = {"logits": logits, **given}
        kept = {name: x.copy() if isinstance(x, np.ndarray) else x for name, x in inputs.items()}
        result: SampleResult = sampler(logits, **given)
        probs = sampler.probs(logits, **given) if exact else None
        for name, before in kept.items():
            if isinstance(before, np.ndarray) and before.tobytes() != inputs[name].tobytes():
                change = f" from {before.tolist()} to {inputs[name].tolist()}"
                detail = f"the sampler changed its caller's {name}{change * (before.size < 9)}"
                raise InvariantError(
                    "inputs_unchanged", detail, self._ids.get(int(kept["seed"][0]))
                )
        call = checked_call(logits, given, HOST)
        for row in rows_of(call):
            if problem := _judge(call, row, result, probs):
                detail = f"for output token {row.position}, {problem[1]}"
                raise InvariantError(problem[0], detail, self._ids.get(row.seed))
        return result


def rows_of(call: SampleCall) -> Iterator[Row]:
    names = (*_FILTERS, "seed", "position")
    columns = {name: np.broadcast_to(getattr(call, name), call.rows).tolist() for name in names}
    for line in range(call.rows):
        raw = call.logits[line if call.indices is None else call.indices[line]]
        edited = reference.edit(raw, call.edits, line) if call.edits else raw
        filters = {name: columns[name][line] for name in _FILTERS}
        filters |= {"joint": call.joint, "min_p_first": call.min_p_first}
        seed = columns["seed"][line] % 2**64
        yield Row(line, raw, edited, filters, seed, columns["position"][line])


def _judge(call: SampleCall, row: Row, result: SampleResult, probs: Array | None) -> Problem | None:
    token, ok = int(result.tokens[row.line]), bool(result.ok[row.line])
    if not np.isfinite(row.edited.max()):
        if ok or token != -1 or (probs is not None and probs[row.line].any()):
            return "nan_row_fails", f"a row with NaN or no token left gave token {token}, ok={ok}"
        return None
    if not ok or not 0 <= token < call.vocab:
        return "valid_row_samples", f"a valid row gave token {token}, ok={ok}"
    if probs is None:
        return _judge_outside(call, row, result)
    first = None
    for slack in (0.0, _SLACK, -_SLACK):  # a boundary may fall either way
        wanted = (wide := row.widened(slack)).probs()
        problem = (
            _filtered(row, token, wanted > 0)
            or _draw(call, wide, result, wanted)
            or _logprobs(call, row, result, wanted)
            or _probs(probs[row.line], wanted)
        )
        if not problem:
            return None
        first = first or problem
    return first


def _judge_outside(call: SampleCall, row: Row, result: SampleResult) -> Problem | None:
    """The token must be one that the most generous convention keeps."""
    hottest = max(row.filters["temperature"], 1.0) if row.filters["temperature"] else 0.0
    widest = row.widened(_OUTSIDE_SLACK, joint=True, temperature=hottest).probs()
    kept = row.edited >= row.edited[widest > 0].min()
    problem = _filtered(row, int(result.tokens[row.line]), kept)
    if not problem and call.logprobs == "raw":
        return _logprobs(call, row, result, widest)
    return problem


def _filtered(row: Row, token: int, kept: np.ndarray) -> Problem | None:
    if kept[token]:
        return None
    if row.edited[token] == -np.inf:
        return "bans_and_filters_hold", f"token {token} is banned, and was drawn"
    rank = int((row.edited > row.edited[token]).sum()) + 1
    detail = f"token {token} was drawn, at rank {rank} after penalties; {kept.sum()} are kept"
    return "bans_and_filters_hold", detail


def _draw(call: SampleCall, row: Row, result: SampleResult, wanted: np.ndarray) -> Problem | None:
    token, temperature = int(result.tokens[row.line]), row.filters["temperature"]
    uniform = partial(reference.uniform, row.seed, row.position, 0)
    if result.rounds is not None and temperature:
        rounds = int(result.rounds[row.line])
        drawn = draw_by_rejection(row.edited, uniform, **row.filters)
        if drawn.rounds <= call.max_rounds:
            if drawn.margin < _SLACK or (drawn.token, drawn.rounds) == (token, rounds):
                return None
            if problem := _borrowed_counters(row, token, rounds):
                return problem
            detail = f"round {rounds} gave {token}, where round {drawn.rounds} gives {drawn.token}"
            return "draw_follows_seed", detail
    u, end = uniform(0), wanted[: token + 1].sum()
    if not (start := end - wanted[token]) - _SLACK <= u <= end + _SLACK:
        return "draw_follows_seed", f"u={u:.6f} gave token {token}, of [{start:.6f}, {end:.6f})"
    return None


def _borrowed_counters(row: Row, token: int, rounds: int) -> Problem | None:
    """Whether a wrong draw is the one that the next token's random numbers would give."""
    for own in reversed(range(1, rounds)):
        uniform = partial(overrunning_uniform, row.seed, row.position, own)
        if draw_by_rejection(row.edited, uniform, **row.filters)[:2] == (token, rounds):
            detail = f"round {rounds} gave {token}, as if from round {own + 1} on it took"
            return "counters_are_disjoint", f"{detail} the random numbers of the next token"
    return None


@np.errstate(divide="ignore")
def _logprobs(
    call: SampleCall, row: Row, result: SampleResult, wanted: np.ndarray
) -> Problem | None:
    if result.logprobs is None:
        return None
    raw = call.logprobs == "raw"
    logprobs = np.log(reference.row_probs(row.raw) if raw else wanted)
    pairs = [(int(result.tokens[row.line]), float(result.logprobs[row.line]))]
    if result.top_tokens is not None and result.top_logprobs is not None:
        listed = [token for token in result.top_tokens[row.line].tolist() if token >= 0]
        pairs += zip(listed, result.top_logprobs[row.line].tolist(), strict=False)
        values = row.raw if raw else row.edited
        best = np.sort(values[logprobs > -25])[::-1][: call.top_logprobs].tolist()
        if values[listed[: len(best)]].tolist() != best:
            return "logprobs_match_source_row", f"{listed} are not the best tokens"
    for token, given in pairs:
        if not abs(given - logprobs[token]) <= _LOGPROB_SLACK:
            detail = f"token {token} has the logprob {logprobs[token]:.4f}, not {given:.4f}"
            return "logprobs_match_source_row", detail
    return None


def _probs(given: np.ndarray, wanted: np.ndarray) -> Problem | None:
    errors = np.where((given != 0) & (wanted == 0), 1.0, abs(given - wanted))
    if errors.sum() <= 2 * _SLACK:
        return None
    token = int(errors.argmax())
    detail = f"probs gives token {token} {given[token]:.6g}, and the reference {wanted[token]:.6g}"
    return "probs_match_reference", detail
