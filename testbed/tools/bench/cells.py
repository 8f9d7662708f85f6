"""The inputs of the sampler's benchmark."""

import functools
import itertools
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from testbed.core.errors import InputError
from testbed.core.sampling import MAX_VOCAB
from testbed.sampling.arrays import narrow, widen
from testbed.sampling.validation import DTYPES

DISTINCT_ROWS = 64  # a larger batch repeats them
SHAPES = ("zipf", "flat", "equal", "sorted", "masked")
USUAL_FILTERS, AWKWARD_BATCHES = ("k50_p90", "p95"), (3, 256)
_ROUNDING = {"float32": 0, "float16": 2.0**-10, "bfloat16": 2.0**-7}
_WARM = {"temperature": 0.8, "top_k": 0, "top_p": 1.0}
_K50_P90, _P95 = _WARM | {"top_k": 50, "top_p": 0.9}, _WARM | {"top_p": 0.95}
_MIX = [_WARM | {"temperature": 0.0}, _K50_P90, _P95]
# The settings that the rows of a batch take in turn. "parts" makes one call for each setting.
FILTERS = {
    "k50_p90": [_K50_P90],
    "k1000": [_WARM | {"top_k": 1000}],
    "p95": [_P95],
    "plain": [_WARM],
    "greedy": _MIX[:1],
    "mixed": _MIX,
    "parts": _MIX,
}


class Cell(NamedTuple):
    vocab: int
    dtype: str
    rows: int
    shape: str  # one of SHAPES, or the path of an .npy file of logits
    filter: str  # or the name of a step's case
    suite: str = "standard"

    def settings(self) -> dict[str, np.ndarray]:
        """Each parameter's value in each row."""
        choices, rows = FILTERS[self.filter], np.arange(self.rows)
        turn = rows * len(choices) // self.rows if self.filter == "parts" else rows % len(choices)
        return {
            name: np.array([each[name] for each in choices], dtype)[turn]
            for name, dtype in [("temperature", "f4"), ("top_k", "i4"), ("top_p", "f4")]
        }

    def calls(self) -> list[slice]:
        """The rows of each call that one step makes."""
        parts = len(_MIX) if self.filter == "parts" else 1
        ends = sorted({-(-part * self.rows // parts) for part in range(parts + 1)})
        return [slice(*span) for span in itertools.pairwise(ends)]


def grid(
    vocabs: Iterable[int],
    dtypes: Iterable[str],
    rows: Iterable[int],
    shapes: Iterable[str],
    filters: Iterable[str],
) -> list[Cell]:
    """Every combination. A file of logits brings its own vocabulary."""
    cells = []
    for cell in itertools.starmap(Cell, itertools.product(vocabs, dtypes, rows, shapes, filters)):
        _require("dtype", cell.dtype, DTYPES)
        _require("filter", cell.filter, FILTERS)
        if cell.shape.endswith(".npy"):
            cell = cell._replace(vocab=_read(cell.shape).shape[1])
        else:
            _require("shape", cell.shape, [*SHAPES, "FILE.npy"])
        if not (0 < cell.vocab <= MAX_VOCAB and 0 < cell.rows * cell.vocab <= 1 << 32):
            raise InputError(
                f"cannot time {cell.rows:,} rows of {cell.vocab:,} tokens: "
                f"the limits are {MAX_VOCAB:,} tokens and 2^32 logits"
            )
        cells.append(cell)
    return list(dict.fromkeys(cells))


def standard(on_gpu: bool, dtype: str) -> list[Cell]:
    """The usual filters on Zipf rows, then the mixed batch, and rows that are awkward."""
    batches, others = ([1, 64, 1024], AWKWARD_BATCHES) if on_gpu else ([64], [64])
    return [
        *grid([128_256], [dtype], batches, ["zipf"], [*USUAL_FILTERS, "k1000", "plain"]),
        *grid([128_256], [dtype], others, ["zipf"], ["mixed", "parts"]),
        *grid([128_256], [dtype], others, SHAPES[1:], USUAL_FILTERS),
        *grid([50_257], [dtype], others, ["zipf"], USUAL_FILTERS),
    ]


def _require(name: str, value: str, choices: Iterable[str]) -> None:
    if value not in choices:
        raise InputError(f"{name} must be one of {', '.join(choices)}, not {value!r}")


def _read(path: str) -> np.ndarray:
    try:
        saved = np.load(Path(path), mmap_mode="r")
    except (OSError, ValueError, EOFError) as error:
        raise InputError(f"{path}: cannot read logits: {error}") from None
    if getattr(saved, "ndim", 0) != 2 or saved.dtype.kind != "f" or not saved.size:
        raise InputError(f"{path}: logits must be a [rows, vocab] array of floats")
    rows = np.array(saved[:: -(-len(saved) // DISTINCT_ROWS)], np.float32)
    if not np.isfinite(rows.max(1)).all():
        raise InputError(f"{path}: a row holds NaN, +inf or no finite logit")
    return rows


@functools.lru_cache(2)
def distinct_rows(shape: str, vocab: int, dtype: str) -> np.ndarray:
    """Rows in the form that `narrow` gives. Zipf rows span the nucleus sizes of real models."""
    if shape not in SHAPES:
        return narrow(_read(shape), dtype)
    rng = np.random.default_rng(0)
    rows: Any = rng.standard_normal((DISTINCT_ROWS, vocab), np.float32)
    if shape in ("zipf", "sorted"):
        log_ranks = np.log(np.arange(1, vocab + 1, dtype=np.float32))
        rows = 20 - rng.uniform(1.1, 2.4, (DISTINCT_ROWS, 1)).astype("f4") * log_ranks + 0.3 * rows
        rows = np.sort(rows) if shape == "sorted" else rng.permuted(rows, axis=1)
    elif shape == "equal":
        rows[:] = 1
    elif shape == "masked":
        for row in rows:
            row[rng.permutation(vocab)[10:]] = -np.inf
    return narrow(rows, dtype)


class _Bounds(NamedTuple):
    best: float
    lowest: float  # the least logit that any tie rule or rounding could keep
    best_chance: float  # at least the probability of drawing a best token


@functools.lru_cache(1024)
def _bounds(
    rows: tuple[str, int, str], source: int, temperature: float, k: int, p: float
) -> _Bounds:
    x = np.sort(widen(distinct_rows(*rows)[source], rows[2]).astype(np.float32))[::-1]
    x = x[x > -np.inf][: (k or None) if temperature else 1]
    sums = np.exp((x - x[0]) / (temperature or 1)).cumsum(dtype=float)
    last = min(int(np.searchsorted(sums, (p + 0.02) * sums[-1])), len(x) - 1)
    return _Bounds(x[0], x[last], min(1, (x == x[0]).sum() / (p * sums[-1])))


def implausible(cell: Cell, tokens: np.ndarray) -> str:
    """Why these cannot be the cell's tokens, or "". It allows any tie rule and some rounding.

    This guards a timing against a kernel that does too little; `testbed check sampler` goes deeper.
    """
    if tokens.min() < 0 or tokens.max() >= cell.vocab:
        return "a token is outside the vocabulary"
    key, settings = (cell.shape, cell.vocab, cell.dtype), cell.settings()
    logits, all_best, chance = distinct_rows(*key), True, 1.0
    for row in np.unique(np.linspace(0, cell.rows - 1, DISTINCT_ROWS).astype(int)).tolist():
        source = row % len(logits)
        bounds = _bounds(key, source, *(column[row].item() for column in settings.values()))
        drawn = widen(logits[source, [tokens[row]]], cell.dtype)[0]
        # A peer may divide by the temperature in 16 bits, which can make neighbours equal.
        if drawn < bounds.lowest - abs(bounds.lowest) * _ROUNDING[cell.dtype]:
            return f"row {row} gave a token outside the kept set"
        all_best, chance = all_best and drawn == bounds.best, chance * bounds.best_chance
    return "it always gave the best token" if all_best and chance < 1e-6 else ""
