"""A slow, plain NumPy sampler in float64: the definition that the kernels are tested against.

It shares no arithmetic with them. Its functions take the parameters of `testbed.sample`.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from testbed.core.sampling import Array, Edits, SampleCall, SampleResult, VerifyResult
from testbed.sampling.arrays import HOST, widen
from testbed.sampling.edits import words_of
from testbed.sampling.validation import checked_call

_ACCEPT_ROUND, _RESIDUAL_ROUND = 0x80000000, 0x80000001


def probs(logits: Array, **parameters: Any) -> np.ndarray:
    """The float64 distribution of each row; all zero where the row fails."""
    return probs_of(checked_call(logits, parameters, HOST))


def sample(logits: Array, **parameters: Any) -> SampleResult:
    """Tokens and float64 logprobs by inverse CDF. Give it `uniforms` or a `seed`."""
    call = checked_call(logits, parameters, HOST)
    tokens, logprobs = np.full(call.rows, -1, np.int32), np.full(call.rows, -np.inf)
    for row, weights in enumerate(probs_of(call)):
        if weights.any():
            tokens[row] = token = _inverse_cdf(weights, _uniform_of(call, row))
            logprobs[row] = _logprob(call, row, 0, token, weights)
    return SampleResult(tokens, tokens >= 0, logprobs if call.logprobs else None)


def verify(
    logits: Array,
    draft_tokens: Array,
    draft_logits: Array | None = None,
    draft_len: Any = None,
    **parameters: Any,
) -> VerifyResult:
    """Tokens, counts and float64 logprobs. Give it a `seed`."""
    call = checked_call(logits, parameters, HOST, (draft_tokens, draft_logits, draft_len))
    shape = call.rows, call.logits.shape[1]
    tokens, logprobs = np.full(shape, -1, np.int32), np.full(shape, -np.inf)
    for row in range(call.rows):
        for place, (token, p) in enumerate(_verified(call, row)):
            tokens[row, place], logprobs[row, place] = token, _logprob(call, row, place, token, p)
    counts = (tokens >= 0).sum(1, dtype=np.int32)
    return VerifyResult(tokens, counts, counts > 0, logprobs if call.logprobs else None)


def _verified(call: SampleCall, row: int) -> list[tuple[int, np.ndarray]]:
    """A row's tokens, each with the distribution of its place; none if the row fails."""
    drafts, temperature = call.drafts, _at(call.temperature, row)
    assert drafts is not None
    listed = drafts.tokens[row, : _at(drafts.length, row)].tolist()
    by_chance, emitted = drafts.logits is not None and temperature > 0, []
    for place, draft in enumerate([*listed, -1]):
        weights = p = _place_probs(call, row, listed[:place])
        if not p.any():
            return []
        if by_chance and draft >= 0:
            source = widen(drafts.logits[_source(call, row), place], drafts.dtype)  # type: ignore[index]
            q = row_probs(source, temperature, from_probs=call.from_probs)
            if not q.any():
                return []
            if _uniform_of(call, row, place, _ACCEPT_ROUND) * q[draft] < p[draft]:
                emitted.append((draft, p))
                continue
            weights = np.maximum(p - q, 0) if (p > q).any() else p
        token = _inverse_cdf(weights, _uniform_of(call, row, place, by_chance * _RESIDUAL_ROUND))
        emitted.append((token, p))
        if by_chance or token != draft:
            break
    return emitted


def _inverse_cdf(weights: np.ndarray, u: float) -> int:
    sums = weights.cumsum()
    return int(min(np.searchsorted(sums, u * sums[-1], side="right"), np.flatnonzero(weights)[-1]))


@np.errstate(divide="ignore")
def _logprob(call: SampleCall, row: int, place: int, token: int, p: np.ndarray) -> float:
    if call.logprobs == "raw":
        p = row_probs(_source_row(call, row, place), from_probs=call.from_probs)
    return float(np.log(p[token]))


def probs_of(call: SampleCall) -> np.ndarray:
    rows = [_place_probs(call, row, []) for row in range(call.rows)]
    return np.reshape(rows, (call.rows, call.vocab))


def _place_probs(call: SampleCall, row: int, accepted: list[int]) -> np.ndarray:
    logits = _source_row(call, row, len(accepted))
    if call.edits is not None:
        logits = edit(logits, call.edits, row, accepted)
    names = "temperature", "top_k", "top_p", "min_p", "joint", "from_probs", "min_p_first"
    return row_probs(logits, *(_at(getattr(call, name), row) for name in names))


def row_probs(
    logits: np.ndarray,
    temperature: float = 1.0,
    top_k: int = 0,
    top_p: float = 1.0,
    min_p: float = 0.0,
    joint: bool = False,
    from_probs: bool = False,
    min_p_first: bool = False,
) -> np.ndarray:
    """The distribution of one row, which has had its edits."""
    values, result = _flush(logits).astype(np.float64), np.zeros(len(logits))
    temperature, top_p, min_p = (float(np.float32(x)) for x in (temperature, top_p, min_p))
    best = values.max()
    if not np.isfinite(best) or (from_probs and (best == 0 or values.min() < 0)):
        return result
    if temperature < np.float32(1e-6):
        temperature, top_k = 1.0, 1
    ranks = np.argsort(-values, kind="stable")
    weights = values[ranks] / best if from_probs else np.exp((values[ranks] - best) / temperature)
    size = min(top_k, len(weights)) if top_k > 0 else len(weights)
    if min_p_first:
        size = min(size, int((weights >= min_p).sum()))
    if top_p < 1:
        target = top_p * (weights if joint else weights[:size]).sum()
        size = min(size, int(np.searchsorted(weights.cumsum(), target)) + 1)
    size = min(size, int((weights >= min_p).sum()))
    result[ranks[:size]] = weights[:size] / weights[:size].sum()
    return result


@np.errstate(over="ignore", invalid="ignore")
def edit(logits: np.ndarray, edits: Edits, row: int, drafts: Sequence[int] = ()) -> np.ndarray:
    """A row after bias, penalties and bans, which are float32 operations.

    `drafts` are those before this place.
    """
    x = _flush(logits)
    if edits.bias_tokens is not None and edits.bias_values is not None:
        used = edits.bias_tokens[row] >= 0
        x[edits.bias_tokens[row][used]] += _flush(edits.bias_values[row][used])
        x = _flush(x)
    length, banned = _at(edits.history_len, row), []
    history = [] if edits.history is None else edits.history[row, :length].tolist()
    history, length = history + list(drafts), length + len(drafts)
    generated = history[_at(edits.prompt_len, row) :]
    repetition, frequency, presence = (
        _flush(_at(penalty, row))
        for penalty in (edits.repetition_penalty, edits.frequency_penalty, edits.presence_penalty)
    )
    seen = np.unique(np.array(history, int))
    x[seen] = _flush(np.where(x[seen] > 0, x[seen] / repetition, x[seen] * repetition))
    seen, times = np.unique(np.array(generated, int), return_counts=True)
    x[seen] = _flush(x[seen] - frequency * times.astype(np.float32)) - presence
    if n := _at(edits.no_repeat_ngram_size, row):
        grams = [history[start : start + n] for start in range(length - n + 1)]
        banned += [gram[-1] for gram in grams if gram[:-1] == history[length - n + 1 :]]
    if edits.end_tokens is not None and len(generated) < _at(edits.min_tokens, row):
        banned += [token for token in edits.end_tokens[row] if token >= 0]
    if edits.bad_words is not None:
        for *start, last in words_of(edits.bad_words[row]):
            if len(start) <= length and history[length - len(start) :] == start:
                banned.append(last)
    if edits.allowed_bitmask is not None:
        tokens, words = np.arange(len(x)), np.atleast_2d(edits.allowed_bitmask[row])[len(drafts)]
        x[words[tokens // 32] >> tokens % 32 & 1 == 0] -= np.inf
    x[banned] -= np.inf
    return x


def philox(counter: tuple[int, ...], key: tuple[int, ...]) -> tuple[int, ...]:
    """Philox4x32-10."""
    for bumps in range(10):
        high0, low0 = divmod(0xD2511F53 * counter[0], 1 << 32)
        high1, low1 = divmod(0xCD9E8D57 * counter[2], 1 << 32)
        k0, k1 = (
            (key[0] + bumps * 0x9E3779B9) % (1 << 32),
            (key[1] + bumps * 0xBB67AE85) % (1 << 32),
        )
        counter = high1 ^ counter[1] ^ k0, low1, high0 ^ counter[3] ^ k1, low0
    return counter


def uniform(seed: int, position: int = 0, stream: int = 0, round_number: int = 0) -> float:
    """The number in [0, 1) that the generator gives."""
    position_high, position_low = divmod(position, 1 << 32)
    key = divmod(seed % (1 << 64), 1 << 32)[::-1]
    words = philox((position_low, position_high, stream, round_number), key)
    return ((words[0] << 32 | words[1]) >> 11) / (1 << 53)


def _uniform_of(call: SampleCall, row: int, place: int = 0, round_number: int = 0) -> float:
    if call.uniforms is not None:
        return _at(call.uniforms, row)
    if call.seed is None:
        raise ValueError("the reference needs a seed or uniforms")
    stream = 0 if np.ndim(call.seed) else row
    return uniform(_at(call.seed, row), _at(call.position, row) + place, stream, round_number)


def _source(call: SampleCall, row: int) -> int:
    return row if call.indices is None else call.indices[row]


def _source_row(call: SampleCall, row: int, place: int) -> np.ndarray:
    return widen(np.atleast_2d(call.logits[_source(call, row)])[place], call.dtype)


def _at(parameter: Any, row: int) -> Any:
    return parameter[row].item() if np.ndim(parameter) else parameter


def _flush(values: Any) -> np.ndarray:
    values = np.asarray(values, np.float32)
    return np.where(abs(values) < np.finfo(np.float32).smallest_normal, np.float32(0), values)
