"""Someone else's sampler: what it declares about itself, and how the testbed calls it."""

import dataclasses
import functools
import importlib
import inspect
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import numpy as np

from testbed.core.arguments import one_of
from testbed.core.errors import BackendError, InputError
from testbed.core.sampling import SampleCall, SampleResult
from testbed.sampling.arrays import HOST, from_numpy, library_of, to_numbers
from testbed.sampling.edits import words_of
from testbed.sampling.validation import DEFAULTS, DTYPES

Function = TypeVar("Function", bound=Callable[..., Any])

# The library and the device of each kind of array.
PLACES = {
    "numpy": ("numpy", HOST),
    "torch": ("torch", HOST),
    "torch-cuda": ("torch", 0),
    "cupy": ("cupy", 0),
}
FILTER_ORDERS = ("top_k_first", "joint", "min_p_first", "temperature_last")
DRAFT_PARAMETERS = ("draft_tokens", "draft_logits", "draft_len")
_PARAMETERS = (*DEFAULTS, *DRAFT_PARAMETERS)
# What a function that takes **kwargs, and declares nothing, is assumed to honour.
_ASSUMED = ("temperature", "top_k", "top_p", "min_p", "seed", "position")


@dataclasses.dataclass(frozen=True)
class Declaration:
    parameters: frozenset[str]
    dtypes: tuple[str, ...] = ("float32",)
    arrays: str = "numpy"
    ties: str | None = None
    filter_order: str | None = None
    per_row: frozenset[str] = frozenset(_PARAMETERS)
    bad_rows: str | None = None
    batch_invariant: bool = True


def declare(
    *,
    parameters: Iterable[str] | None = None,
    dtypes: Iterable[str] = ("float32",),
    arrays: str = "numpy",
    ties: str | None = None,
    filter_order: str | None = None,
    per_row: Iterable[str] | None = None,
    bad_rows: str | None = None,
    batch_invariant: bool = True,
) -> Callable[[Function], Function]:
    """A decorator that says what a sampler supports, for checks, benchmarks and scenarios.

    The sampler is called as `testbed.sample` is, and returns tokens or an object with `.tokens`.
    One that takes `draft_tokens` is a verifier, and is called as `testbed.verify` is.
    A convention left at None may be any of those listed, and a check reports which it saw.

    Args:
        parameters: Those of `testbed.sample` that it honours. By default, those it names.
        dtypes: The types of logits that it takes.
        arrays: What it takes: "numpy", "torch", "torch-cuda" or "cupy".
        ties: Who stays when equal logits straddle a cut: "lowest_id", "keep_all" or "any".
        filter_order: What it does unasked: "top_k_first", "joint", "min_p_first", or (only if
            declared) "temperature_last".
        per_row: The parameters that may have one value a row. By default, all.
        bad_rows: Whether a row with NaN is "flagged" by token -1, "isolated" from the other rows
            without a flag, or "unsupported".
        batch_invariant: Whether a row with its own seed draws the same token in any batch.
    """
    declared = Declaration(
        frozenset(one_of("parameters", name, *_PARAMETERS) for name in parameters or ()),
        tuple(one_of("dtypes", dtype, *DTYPES) for dtype in dtypes),
        one_of("arrays", arrays, *PLACES),
        one_of("ties", ties, None, "lowest_id", "keep_all", "any"),
        one_of("filter_order", filter_order, None, *FILTER_ORDERS),
        frozenset(
            _PARAMETERS
            if per_row is None
            else (one_of("per_row", n, *_PARAMETERS) for n in per_row)
        ),
        one_of("bad_rows", bad_rows, None, "flagged", "isolated", "unsupported"),
        batch_invariant,
    )
    if not declared.dtypes:
        raise ValueError("dtypes must name at least one type")

    def decorate(sampler: Function) -> Function:
        named = _named_parameters(sampler) if parameters is None else declared.parameters
        sampler.declaration = dataclasses.replace(declared, parameters=named)  # type: ignore[attr-defined]
        return sampler

    return decorate


def _named_parameters(sampler: Callable[..., Any]) -> frozenset[str]:
    try:
        listed = inspect.signature(sampler).parameters.values()
    except ValueError:  # a compiled function may have no signature
        return frozenset(_ASSUMED)
    takes_any = any(each.kind is each.VAR_KEYWORD for each in listed)
    named = {each.name for each in listed if each.name in _PARAMETERS}
    return frozenset(named.union(_ASSUMED if takes_any else ()))


class OutsideSampler:
    """Calls a user's sampler with NumPy arrays, whatever it takes and returns.

    It is also a back end for calls that are wholly on the host, which is how scenarios use it.
    """

    def __init__(self, function: Callable[..., Any], name: str | None = None) -> None:
        self.name = name or getattr(function, "__name__", type(function).__name__)
        if not callable(function):
            raise InputError(f"{self.name} is not a sampler: it cannot be called")
        self.function = function
        self.declared: Declaration = getattr(function, "declaration", None) or Declaration(
            _named_parameters(function)
        )
        self.library, self.device = PLACES[self.declared.arrays]
        self.verifies = self.takes("draft_tokens")
        _require_library(self.name, self.library, self.device)

    def takes(self, *names: str) -> bool:
        return self.declared.parameters.issuperset(names)

    def takes_per_row(self, *names: str) -> bool:
        return self.takes(*names) and self.declared.per_row.issuperset(names)

    def requires(self, name: str) -> bool:
        return name in self._required

    def convert(self, value: Any, dtype: str = "") -> Any:
        """An argument as the sampler takes it. Integers are int64, and floats keep their type."""
        if isinstance(value, tuple):
            return tuple(map(self.convert, value))
        if not isinstance(value, np.ndarray):
            return value
        if value.dtype == np.uint64:
            value = value.view(np.int64)
        return from_numpy(value, self.library, self.device, dtype)

    def call(self, logits: Any, arguments: dict[str, Any]) -> Any:
        """Call it with converted arguments, and defaults for those that it cannot do without."""
        return self.function(logits, **self._required | arguments)

    @functools.cached_property
    def _required(self) -> dict[str, Any]:
        try:
            listed = inspect.signature(self.function).parameters
        except ValueError:
            return {}
        return {
            name: DEFAULTS.get(name)
            for name in _PARAMETERS
            if name in listed and listed[name].default is inspect.Parameter.empty
        }

    def result_of(self, returned: Any, rows: int) -> SampleResult:
        """What the sampler returned, in NumPy."""
        fields = {name: getattr(returned, name, None) for name in SampleResult._fields}
        if fields["tokens"] is None:
            fields["tokens"] = returned
        for name, value in fields.items():
            if value is not None:
                fields[name] = _numbers(value)
        tokens = np.asarray(fields["tokens"])
        if tokens.dtype.kind not in "iu" or tokens.size != rows:
            raise InputError(
                f"{self.name} must return one integer token for each of {rows} rows, "
                f"but it returned {tokens.dtype} of shape {tokens.shape}"
            )
        tokens = tokens.reshape(rows).astype(np.int64)
        ok = tokens >= 0 if fields["ok"] is None else np.reshape(fields["ok"], rows).astype(bool)
        return SampleResult(**fields | {"tokens": tokens, "ok": ok})

    def verified(self, returned: Any, rows: int, places: int) -> np.ndarray:
        """A verifier's [rows, places] tokens, with -1 past its `count` if it gives one."""
        tokens = _numbers(getattr(returned, "tokens", returned))
        if tokens.dtype.kind not in "iu" or tokens.size != rows * places:
            raise InputError(
                f"{self.name} must return integer tokens of shape {(rows, places)}, "
                f"but it returned {tokens.dtype} of shape {tokens.shape}"
            )
        tokens = tokens.reshape(rows, places).astype(np.int64)
        count = getattr(returned, "count", None)
        if count is not None and not callable(count):  # as a list's is
            tokens[np.arange(places) >= _numbers(count).reshape(rows, 1)] = -1
        return tokens

    def sample(self, call: SampleCall) -> SampleResult:
        logits, arguments = call.logits, arguments_of(call)
        if "indices" in arguments and "indices" not in self.declared.parameters:
            logits = logits[arguments.pop("indices")]
        for name in {"seed", "position"} - self.declared.parameters:
            arguments.pop(name, None)  # it has a generator of its own
        if self.declared.filter_order == arguments.get("filter_order", "top_k_first"):
            arguments.pop("filter_order", None)
        if missing := sorted(set(arguments) - self.declared.parameters):
            raise InputError(f"the sampler {self.name} does not support {', '.join(missing)}")
        if call.dtype not in self.declared.dtypes:
            raise InputError(f"the sampler {self.name} does not take {call.dtype} logits")
        singly = [
            name
            for name, value in arguments.items()
            if name not in self.declared.per_row and _is_per_row(value)
        ]
        if singly:
            return self._row_by_row(logits, call.dtype, arguments, call.rows)
        return self._sample(logits, call.dtype, arguments, call.rows)

    def _sample(
        self, logits: Any, dtype: str, arguments: dict[str, Any], rows: int
    ) -> SampleResult:
        converted = {name: self.convert(value) for name, value in arguments.items()}
        result = self.result_of(self.call(self.convert(logits, dtype), converted), rows)
        if "logprobs" in arguments and result.logprobs is None:
            raise InputError(f"the sampler {self.name} was asked for logprobs, but returned none")
        ok = result.ok & (result.tokens >= 0) & (result.tokens < logits.shape[1])
        return result._replace(tokens=np.where(ok, result.tokens, -1).astype(np.int32), ok=ok)

    def _row_by_row(
        self, logits: Any, dtype: str, arguments: dict[str, Any], rows: int
    ) -> SampleResult:
        def line(name: str, value: Any, row: int) -> Any:
            if isinstance(value, tuple):
                return tuple(part[row : row + 1] for part in value)
            if isinstance(value, list):
                return value[row : row + 1]
            if _is_per_row(value) and name not in self.declared.per_row:
                return value[row].item()
            return value[row : row + 1] if np.ndim(value) else value

        results = []
        for row in range(rows):
            own = {name: line(name, value, row) for name, value in arguments.items()}
            source = logits if "indices" in own else logits[row : row + 1]
            results.append(self._sample(source, dtype, own, 1))
        parts = zip(*results, strict=True)
        return SampleResult(*(None if part[0] is None else np.concatenate(part) for part in parts))

    def probs(self, call: SampleCall) -> np.ndarray:
        raise InputError(f"the sampler {self.name} cannot report its probabilities")


def _numbers(value: Any) -> np.ndarray:
    return to_numbers(value) if library_of(value.__class__) else np.asarray(value)


def _is_per_row(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.ndim == 1


def arguments_of(call: SampleCall) -> dict[str, Any]:
    """The arguments of `sample` that give a host call, less those at their defaults."""
    given = {name: getattr(call, name) for name in DEFAULTS if hasattr(call, name)}
    given["filter_order"] = FILTER_ORDERS[call.joint + 2 * call.min_p_first]
    if given.pop("max_rounds"):
        given |= {"algorithm": "rejection", "max_rounds": call.max_rounds}
    if (edits := call.edits) is not None:
        given |= {name: getattr(edits, name) for name in DEFAULTS if hasattr(edits, name)}
        if edits.bias_tokens is not None and edits.bias_tokens.size:
            given["logit_bias"] = edits.bias_tokens, edits.bias_values
        if edits.bad_words is not None:
            given["bad_words"] = [words_of(line) for line in edits.bad_words]
        if edits.history is None:
            del given["history_len"]
    return {
        name: value
        for name, value in given.items()
        if value is not None and (DEFAULTS[name] is None or np.any(value != DEFAULTS[name]))
    }


def _require_library(name: str, library: str, device: int) -> None:
    try:
        module = importlib.import_module(library)
    except ImportError:
        raise BackendError(f"{name} takes {library} arrays: install {library}") from None
    try:
        usable = device == HOST or module.cuda.is_available()
    except RuntimeError:  # CuPy, without a driver
        usable = False
    if not usable:
        raise BackendError(f"{name} takes arrays on a GPU, and {library} finds none")
