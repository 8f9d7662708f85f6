"""A slow, plain NumPy sampler in float64: the definition that the kernels are tested against.

It shares no arithmetic with them. Its functions take the parameters of `testbed.sample`.
"""

from collections import Counter
from typing import Any

import numpy as np

from testbed.core.sampling import Array, Edits, SampleCall, SampleResult
from testbed.sampling.arrays import HOST, widen
from testbed.sampling.validation import checked_call


def probs(logits: Array, **parameters: Any) -> np.ndarray:
    """The float64 distribution of each row; all zero where the row fails."""
    return probs_of(checked_call(logits, parameters, HOST))


def sample(logits: Array, **parameters: Any) -> SampleResult:
    """Tokens and float64 logprobs by inverse CDF. Give it `uniforms` or a `seed`."""
    call = checked_call(logits, parameters, HOST)
    tokens, logprobs = np.full(call.rows, -1, np.int32), np.full(call.rows, -np.inf)
    for row, weights in enumerate(probs_of(call)):
        if weights.any():
            sums = weights.cumsum()
            crossed = np.searchsorted(sums, _uniform_of(call, row) * sums[-1], side="right")
            tokens[row] = token = min(crossed, np.flatnonzero(weights)[-1])
            if call.logprobs == "raw":
                weights = row_probs(_source_row(call, row), from_probs=call.from_probs)
            with np.errstate(divide="ignore"):
                logprobs[row] = np.log(weights[token])
    return SampleResult(tokens, tokens >= 0, logprobs if call.logprobs else None)


def probs_of(call: SampleCall) -> np.ndarray:
    result = np.zeros((call.rows, call.vocab))
    for row in range(call.rows):
        logits = _source_row(call, row)
        if call.edits is not None:
            logits = edit(logits, call.edits, row)
        names = "temperature", "top_k", "top_p", "min_p", "joint", "from_probs"
        result[row] = row_probs(logits, *(_at(getattr(call, name), row) for name in names))
    return result


def row_probs(
    logits: np.ndarray,
    temperature: float = 1.0,
    top_k: int = 0,
    top_p: float = 1.0,
    min_p: float = 0.0,
    joint: bool = False,
    from_probs: bool = False,
) -> np.ndarray:
    """The distribution of one row, which has had its edits."""
    values, result = _flush(logits).astype(np.float64), np.zeros(len(logits))
    temperature, top_p, min_p = (float(np.float32(x)) for x in (temperature, top_p, min_p))
    best = values.max()
    if not np.isfinite(best) or (from_probs and (best == 0 or values.min() < 0)):
        return result
    if temperature == 0:
        temperature, top_k = 1.0, 1
    ranks = np.argsort(-values, kind="stable")
    weights = values[ranks] / best if from_probs else np.exp((values[ranks] - best) / temperature)
    size = min(top_k, len(weights)) if top_k > 0 else len(weights)
    if top_p < 1:
        target = top_p * (weights if joint else weights[:size]).sum()
        size = min(size, int(np.searchsorted(weights.cumsum(), target)) + 1)
    size = min(size, int((weights >= min_p).sum()))
    result[ranks[:size]] = weights[:size] / weights[:size].sum()
    return result


@np.errstate(over="ignore", invalid="ignore")
def edit(logits: np.ndarray, edits: Edits, row: int) -> np.ndarray:
    """A row after bias, penalties and bans, which are float32 operations."""
    x = _flush(logits)
    if edits.bias_tokens is not None and edits.bias_values is not None:
        used = edits.bias_tokens[row] >= 0
        x[edits.bias_tokens[row][used]] += _flush(edits.bias_values[row][used])
        x = _flush(x)
    length, banned = _at(edits.history_len, row), []
    history = [] if edits.history is None else edits.history[row, :length].tolist()
    generated = history[_at(edits.prompt_len, row) :]
    repetition, frequency, presence = (
        _flush(_at(penalty, row))
        for penalty in (edits.repetition_penalty, edits.frequency_penalty, edits.presence_penalty)
    )
    for token in set(history):
        x[token] = _flush(x[token] / repetition if x[token] > 0 else x[token] * repetition)
    for token, times in Counter(generated).items():
        x[token] = _flush(x[token] - frequency * np.float32(times)) - presence
    if n := _at(edits.no_repeat_ngram_size, row):
        grams = [history[start : start + n] for start in range(length - n + 1)]
        banned += [gram[-1] for gram in grams if gram[:-1] == history[length - n + 1 :]]
    if edits.end_tokens is not None and len(generated) < _at(edits.min_tokens, row):
        banned += [token for token in edits.end_tokens[row] if token >= 0]
    if edits.allowed_bitmask is not None:
        tokens = np.arange(len(x))
        banned += list(tokens[edits.allowed_bitmask[row][tokens // 32] >> tokens % 32 & 1 == 0])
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


def _uniform_of(call: SampleCall, row: int) -> float:
    if call.uniforms is not None:
        return _at(call.uniforms, row)
    if call.seed is None:
        raise ValueError("the reference needs a seed or uniforms")
    return uniform(_at(call.seed, row), _at(call.position, row), 0 if np.ndim(call.seed) else row)


def _source_row(call: SampleCall, row: int) -> np.ndarray:
    return widen(call.logits[row if call.indices is None else call.indices[row]], call.dtype)


def _at(parameter: Any, row: int) -> Any:
    return parameter[row].item() if np.ndim(parameter) else parameter


def _flush(values: Any) -> np.ndarray:
    values = np.asarray(values, np.float32)
    return np.where(abs(values) < np.finfo(np.float32).smallest_normal, np.float32(0), values)
