"""Putting inputs to a sampler under test, and the forms in which findings are told."""

import contextlib
import copy
import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from testbed.core.sampling import SampleResult
from testbed.sampling.arrays import narrow
from testbed.sampling.outside import OutsideSampler

PASSED, CONVENTION, ROUNDING, SKIPPED, FAILED = (
    "passed",
    "convention",
    "rounding",
    "skipped",
    "FAILED",
)
LOGITS_A_CALL, ROWS_A_CALL = 1 << 22, 1 << 14


@dataclasses.dataclass(frozen=True)
class Example:
    """An input: float32 logits that `dtype` can hold, and parameters of `testbed.sample`."""

    logits: np.ndarray
    parameters: dict[str, Any]
    dtype: str = "float32"

    def __str__(self) -> str:
        suffix = "" if self.dtype == "float32" else f" in {self.dtype}"
        parts = [f"logits={_show(self.logits)}{suffix}"]
        return ", ".join(parts + [f"{name}={_show(x)}" for name, x in self.parameters.items()])


def _show(value: Any) -> str:
    if not isinstance(value, np.ndarray):
        return repr(value)
    text = np.array2string(value, 10**6, separator=", ", threshold=80, formatter={"all": str})
    return text.replace("\n", "") + (f" of shape {value.shape}" if value.size > 80 else "")


class Outcome(NamedTuple):
    verdict: str
    message: str
    example: Example | None = None


class Wrong(Exception):
    """The sampler did something that no convention explains."""

    def __init__(self, message: str, example: Example) -> None:
        super().__init__(message)
        self.example = example


class Raised(Wrong):
    """The sampler raised an exception."""


class Probe:
    def __init__(self, sampler: OutsideSampler, draws: int, seed: int) -> None:
        self.sampler, self.declared, self.draws = sampler, sampler.declared, draws
        self.rng = np.random.default_rng(seed)
        self.dtype = "float32" if "float32" in self.declared.dtypes else self.declared.dtypes[0]
        declared = self.declared.filter_order
        # The orders of filters that explain all that has been seen so far.
        self.orders = [declared] if declared else ["top_k_first", "joint", "min_p_first"]

    def example(self, logits: Any, **parameters: Any) -> Example:
        return Example(np.atleast_2d(np.asarray(logits, np.float32)), parameters, self.dtype)

    def accepts(self, parameters: dict[str, Any]) -> bool:
        arrays = [
            name for name, x in parameters.items() if isinstance(x, np.ndarray) and x.ndim == 1
        ]
        return self.sampler.takes(*parameters) and self.sampler.takes_per_row(*arrays)

    def fresh_randomness(self, rows: int) -> dict[str, Any]:
        """Arguments that make a batch's draws independent of each other and of all before."""
        if self.sampler.takes("seed"):
            each = self.sampler.takes_per_row("seed")
            return {"seed": self.rng.integers(1 << 62, size=rows) if each else self.new_seed()}
        return {"uniforms": self.rng.random(rows)} if self.sampler.takes("uniforms") else {}

    def new_seed(self) -> int:
        return int(self.rng.integers(1 << 31))

    def convert(self, example: Example) -> tuple[Any, dict[str, Any]]:
        """Copies, as the sampler takes them, with randomness added where the example has none."""
        parameters = copy.deepcopy(example.parameters)
        if not {"seed", "uniforms"} & set(parameters):
            parameters |= self.fresh_randomness(len(parameters.get("indices", example.logits)))
        logits = self.sampler.convert(narrow(example.logits, example.dtype), example.dtype)
        return logits, {name: self.sampler.convert(value) for name, value in parameters.items()}

    def call(self, example: Example, logits: Any, arguments: dict[str, Any]) -> SampleResult:
        rows = len(arguments.get("indices", logits))
        with self.reporting(example):
            self.returned = self.sampler.call(logits, arguments)
            return self.sampler.result_of(self.returned, rows)

    @contextlib.contextmanager
    def reporting(self, example: Example) -> Iterator[None]:
        try:
            with np.errstate(all="ignore"):
                yield
        except Exception as error:  # whatever goes wrong in there is a finding
            message = f"it raised {type(error).__name__}: {error}"
            if not hasattr(self.sampler.function, "declaration"):
                message += " (testbed.sampling.declare can say what it does not take)"
            raise Raised(message, example) from error

    def run(self, example: Example) -> SampleResult:
        return self.call(example, *self.convert(example))

    def draw(self, example: Example, draws: int) -> np.ndarray:
        """[rows, draws] tokens, from batches that repeat the example. -1 marks a failed row."""
        rows, vocab = example.logits.shape
        most = max(1, min(LOGITS_A_CALL // vocab, ROWS_A_CALL) // rows)
        calls = -(-draws // most)
        copies = -(-draws // calls)
        batch = Example(
            np.tile(example.logits, (copies, 1)),
            {name: _repeat(value, copies) for name, value in example.parameters.items()},
            example.dtype,
        )
        results = [self.call(example, *self.convert(batch)) for _ in range(calls)]
        tokens = np.concatenate([np.where(each.ok, each.tokens, -1) for each in results])
        return tokens.reshape(-1, rows).T


def _repeat(value: Any, copies: int) -> Any:
    return np.concatenate([value] * copies) if isinstance(value, np.ndarray) else value
