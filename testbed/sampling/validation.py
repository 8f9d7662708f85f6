"""From the arguments of `sample` to the call that a back end receives."""

from typing import Any

from testbed.core.arguments import bounded_int, one_of
from testbed.core.sampling import (
    MAX_DRAFTS,
    MAX_ROUNDS,
    MAX_TOP_LOGPROBS,
    MAX_VOCAB,
    Array,
    SampleCall,
)
from testbed.sampling.drafts import checked_drafts
from testbed.sampling.edits import OFF, checked_edits
from testbed.sampling.parameters import DTYPES as DTYPES
from testbed.sampling.parameters import Rule, checked_array, checked_logits, per_row

FILTER_ORDERS = ("top_k_first", "joint", "min_p_first")
# Every parameter but `logits` and `backend`, with its default.
DEFAULTS: dict[str, Any] = {
    "temperature": 1.0,
    "top_k": 0,
    "top_p": 1.0,
    "min_p": 0.0,
    "seed": None,
    "position": 0,
    "uniforms": None,
    "indices": None,
    "filter_order": "top_k_first",
    "logprobs": None,
    "top_logprobs": 0,
    "cumulative_logprobs": None,
    "logit_bias": None,
    "history": None,
    "history_len": None,
    **OFF,
    "end_tokens": None,
    "allowed_bitmask": None,
    "bad_words": None,
    "from_probs": False,
    "algorithm": "inverse_cdf",
    "max_rounds": 32,
}
EDITS = frozenset(
    ["logit_bias", "history", "history_len", "end_tokens", "allowed_bitmask", "bad_words", *OFF]
)
_PLAIN = ("temperature", "top_k", "top_p", "min_p", "seed", "position")
_USUAL = frozenset(_PLAIN)
_FILTERS = ("top_k", "top_p", "min_p")


def changed(arguments: dict[str, Any]) -> dict[str, Any]:
    """Those of a function's `locals()` that are parameters and were given a value."""
    return {
        name: value
        for name, value in arguments.items()
        if value is not DEFAULTS.get(name, value)  # identity is enough: the rest gets checked
    }


def checked_call(
    logits: Array, given: dict[str, Any], device: int, drafts: tuple[Any, Any, Any] | None = None
) -> SampleCall:
    """Validate the parameters in `given`. `device` is the GPU that will run, or HOST.

    `drafts` holds the tokens, logits and lengths that `verify` was given.
    """
    logits, dtype = checked_logits("logits", logits, device)
    shape = logits.shape
    if len(shape) != (3 if drafts else 2) or not 0 < shape[-1] <= MAX_VOCAB:
        raise ValueError(
            f"logits must have shape [rows, {'k + 1, ' if drafts else ''}vocab] "
            f"with 1 to {MAX_VOCAB:,} tokens, not {tuple(shape)}"
        )
    if drafts and not 0 < shape[1] <= MAX_DRAFTS + 1:
        raise ValueError(f"logits must have 1 to {MAX_DRAFTS + 1:,} places a row, not {shape[1]:,}")
    call = SampleCall(logits, dtype, shape[0], shape[-1], seed=None)
    if given.get("indices") is not None:
        rule = Rule("int64", 0, call.rows - 1, f"numbers of the {call.rows} rows of logits")
        call.indices = checked_array("indices", given["indices"], rule, device)
        if call.indices.ndim != 1:
            raise ValueError(f"indices must have shape [rows], not {tuple(call.indices.shape)}")
        call.rows = call.indices.shape[0]
    for name in _PLAIN:
        if name in given and (name != "seed" or given[name] is not None):
            value = _without_none(given[name], DEFAULTS[name]) if name in _FILTERS else given[name]
            setattr(call, name, per_row(name, value, call.rows, device))
    if not _USUAL.issuperset(given):
        _add_options(call, DEFAULTS | given, device)
        if not EDITS.isdisjoint(given):
            places = shape[1] if drafts else None
            call.edits = checked_edits(DEFAULTS | given, call.rows, call.vocab, device, places)
        if call.from_probs:
            _refuse_logit_options(call)
    if drafts:
        call.drafts = checked_drafts(call, *drafts, device)
    return call


def _without_none(value: Any, off: float) -> Any:
    if isinstance(value, list | tuple):
        return [off if each is None else each for each in value]
    return off if value is None else value


def _add_options(call: SampleCall, given: dict[str, Any], device: int) -> None:
    order = one_of("filter_order", given["filter_order"], *FILTER_ORDERS)
    call.joint, call.min_p_first = order == "joint", order == "min_p_first"
    call.logprobs = one_of("logprobs", given["logprobs"], None, "raw", "processed")
    call.top_logprobs = bounded_int("top_logprobs", given["top_logprobs"], 0, MAX_TOP_LOGPROBS)
    for name in "uniforms", "cumulative_logprobs":
        if given[name] is not None:
            setattr(call, name, per_row(name, given[name], call.rows, device))
    if not call.logprobs and (call.top_logprobs or call.cumulative_logprobs is not None):
        name = "top_logprobs" if call.top_logprobs else "cumulative_logprobs"
        raise ValueError(f"{name} needs logprobs='raw' or logprobs='processed'")
    max_rounds = bounded_int("max_rounds", given["max_rounds"], 1, MAX_ROUNDS)
    if one_of("algorithm", given["algorithm"], "inverse_cdf", "rejection") == "rejection":
        if call.uniforms is not None:
            raise ValueError(
                "uniforms cannot drive algorithm='rejection', which draws many: seed it"
            )
        call.max_rounds = max_rounds
    if type(given["from_probs"]).__name__ != "bool":  # NumPy's too
        raise TypeError(f"from_probs must be True or False, not {given['from_probs']!r}")
    call.from_probs = bool(given["from_probs"])


def _refuse_logit_options(call: SampleCall) -> None:
    if not (isinstance(call.temperature, float) and call.temperature == 1):
        raise ValueError("from_probs takes no temperature; top_k=1 picks the likeliest token")
    if call.edits is not None:
        raise ValueError("from_probs takes no logit_bias, history, bad_words or allowed_bitmask")
