"""What an engine's step asks of its sampler: the cases, their inputs, and a check of the results.

Request r is like request r + DISTINCT_ROWS but for its seed, so a large batch is quick to make.
"""

import functools
from typing import Any, NamedTuple

import numpy as np

from testbed.core.sampling import Edits
from testbed.sampling import reference
from testbed.sampling.arrays import narrow, widen
from testbed.tools.bench.cells import DISTINCT_ROWS, Cell, distinct_rows

DRAFTS = 4
_CHECKED_ROWS = 8
# Peers scale and penalise in the logits' own type, where neighbours are 0.125 apart.
_LOGIT_SLACK, _TOP_P_SLACK = 0.3, 0.02


class Case(NamedTuple):
    top_k: int = 50
    top_p: float = 0.9
    temperature: float = 0.8
    logprobs: int | None = None  # raw: the drawn token's, and so many of the best
    history: int = 0  # tokens under penalties, of which the last quarter were generated
    mask: str = ""  # what a bitmask allows: "half", "ten" or "most"
    bias: int = 0  # tokens
    drafts: str = ""  # what the drafter hands over: "tokens", or "logits" too
    one_in: int = 1  # of so many rows, one asks for the history, mask or drafts

    @property
    def filters(self) -> dict[str, Any]:
        return {"temperature": self.temperature, "top_k": self.top_k, "top_p": self.top_p}


STEP = {
    "greedy": Case(0, 1.0, temperature=0.0),
    "plain": Case(0, 1.0),
    "k50_p90": Case(),
    "p95": Case(0, 0.95),
    "logprob": Case(0, 1.0, logprobs=0),
    "top20": Case(logprobs=20),
    "penalties": Case(history=4096),
    "mask": Case(mask="half"),
    "everything": Case(0, 0.95, logprobs=5, history=4096, mask="half"),
    "draft_tokens": Case(drafts="tokens"),
    "draft_logits": Case(drafts="logits"),
    "draft_logits_plain": Case(0, 1.0, drafts="logits"),
}
VARIANTS = {
    "penalties_100": Case(history=100),
    "penalties_100k": Case(history=100_000),
    "mask_ten": Case(mask="ten"),
    "mask_most": Case(mask="most"),
    "bias": Case(bias=100),
    "some_penalties": Case(history=4096, one_in=8),
    "some_masks": Case(mask="half", one_in=8),
    "some_drafts": Case(drafts="tokens", one_in=8),
}
CASES = STEP | VARIANTS


def sources(cell: Cell) -> np.ndarray:
    """Which of the distinct rows each request reads; with drafts, [rows, places] of them."""
    shape = (cell.rows, DRAFTS + 1) if CASES[cell.filter].drafts else (cell.rows,)
    return np.arange(np.prod(shape)).reshape(shape) % DISTINCT_ROWS


@functools.lru_cache(1)
def draft_rows(vocab: int, dtype: str) -> np.ndarray:
    """A draft model's logits for each distinct row."""
    noise = np.random.default_rng(1).standard_normal((DISTINCT_ROWS, vocab), np.float32)
    return narrow(widen(distinct_rows("zipf", vocab, dtype), dtype) + noise / 2, dtype)


@functools.lru_cache(1)
def lists(name: str, vocab: int, dtype: str) -> dict[str, Any]:
    """The arguments of the distinct requests that only some cases have."""
    case, rng, rows = CASES[name], np.random.default_rng(2), DISTINCT_ROWS
    asks, given = np.arange(rows) % case.one_in == 0, dict[str, Any]()
    if case.history:  # low ids are the most common, as in text
        given["history"] = (vocab ** rng.random((rows, case.history))).astype(np.int32) - 1
        given["prompt_len"] = np.full(rows, case.history * 3 // 4, np.int32)
        given["repetition_penalty"] = np.where(asks, 1.1, 1).astype(np.float32)
        given["presence_penalty"] = np.where(asks, 0.5, 0).astype(np.float32)
    if case.mask:
        given["allowed_bitmask"] = np.where(asks[:, None], _bitmask(case.mask, vocab, rng), -1)
    if case.bias:
        shape = rows, min(case.bias, vocab)
        tokens = np.array([rng.choice(vocab, shape[1], replace=False) for _ in range(rows)], "i4")
        given["logit_bias"] = tokens, rng.uniform(-5, 5, shape).astype(np.float32)
    if case.drafts:
        scores = widen(draft_rows(vocab, dtype), dtype).astype(np.float32) / case.temperature
        if case.drafts == "logits":  # a draw from their softmax
            scores -= np.log(rng.standard_exponential(scores.shape, np.float32) + 1e-30)
        lines = sources(Cell(vocab, dtype, rows, "zipf", name))[:, :DRAFTS]
        given["draft_tokens"] = scores.argmax(1).astype(np.int32)[lines]
        if case.one_in > 1:
            given["draft_len"] = np.where(asks, DRAFTS, 0).astype(np.int32)
    return given


def _bitmask(kind: str, vocab: int, rng: np.random.Generator) -> np.ndarray:
    shape = DISTINCT_ROWS, -(-vocab // 32)
    if kind == "half":
        return rng.integers(-(1 << 31), 1 << 31, shape, np.int32)
    few = np.zeros(shape, np.int32)
    tokens = rng.integers(vocab, size=(DISTINCT_ROWS, 10 if kind == "ten" else vocab // 1000 + 1))
    bits = np.int32(1) << (tokens % 32).astype(np.int32)
    np.bitwise_or.at(few, (np.arange(DISTINCT_ROWS)[:, None], tokens // 32), bits)
    return few if kind == "ten" else ~few


class _Expected(NamedTuple):
    allowed: np.ndarray  # the tokens that some tie rule or rounding could keep
    log_total: float  # of the raw row


@functools.lru_cache(_CHECKED_ROWS * (DRAFTS + 1))
def _expected(name: str, vocab: int, dtype: str, row: int, source: int) -> _Expected:
    case, given = CASES[name], lists(name, vocab, dtype)
    raw = widen(distinct_rows("zipf", vocab, dtype)[source], dtype).astype(np.float32)
    edits = Edits(**{key: x for key, x in given.items() if key in Edits.__slots__})
    edits.history_len = case.history
    edits.bias_tokens, edits.bias_values = given.get("logit_bias", (None, None))
    edited = reference.edit(raw, edits, row)
    ranked = np.sort(edited[edited > -np.inf])[::-1][
        : (case.top_k or None) if case.temperature else 1
    ]
    sums = np.exp((ranked - ranked[0]) / (case.temperature or 1)).cumsum(dtype=float)
    last = min(int(np.searchsorted(sums, (case.top_p + _TOP_P_SLACK) * sums[-1])), len(sums) - 1)
    allowed = edited >= ranked[last] - (_LOGIT_SLACK if case.temperature else 0)
    return _Expected(allowed, raw.max() + np.log(np.exp(raw - raw.max()).sum(dtype=float)))


@functools.lru_cache(1)
def _best_tokens(vocab: int, dtype: str) -> np.ndarray:
    return widen(distinct_rows("zipf", vocab, dtype), dtype).argmax(1)


def implausible(cell: Cell, tokens: np.ndarray, logprobs: np.ndarray | None) -> str:
    """Why these cannot be the step's [rows, places] tokens, padded with -1, or ""."""
    case, key = CASES[cell.filter], (cell.filter, cell.vocab, cell.dtype)
    logits, lines = (
        distinct_rows("zipf", cell.vocab, cell.dtype),
        sources(cell).reshape(cell.rows, -1),
    )
    if tokens[:, 0].min() < 0 or tokens.max() >= cell.vocab:
        return "a token is outside the vocabulary"
    if case.drafts:
        given, requests = lists(*key), np.arange(cell.rows) % DISTINCT_ROWS
        accepted = tokens[:, :DRAFTS] == given["draft_tokens"][requests]
        if "draft_len" in given:
            accepted &= np.arange(DRAFTS) < given["draft_len"][requests, None]
        if (accepted != (tokens[:, 1:] >= 0))[tokens[:, :DRAFTS] >= 0].any():
            return "a row does not end at its first rejected draft"
    for row, place in np.argwhere(tokens[:_CHECKED_ROWS] >= 0).tolist():
        token, source = tokens[row, place], int(lines[row, place])
        expected = _expected(*key, row, source)
        if not expected.allowed[token]:
            return f"row {row} gave a token outside the kept set"
        if case.logprobs is not None:
            wanted = widen(logits[source, [token]], cell.dtype)[0] - expected.log_total
            if logprobs is None or not abs(logprobs.reshape(-1)[row] - wanted) < 0.01:
                return f"row {row} gave a wrong logprob"
    all_best = (tokens[:, 0] == _best_tokens(cell.vocab, cell.dtype)[lines[:, 0]]).all()
    return (
        "it always gave the best token" if all_best and case.temperature and cell.rows >= 64 else ""
    )
