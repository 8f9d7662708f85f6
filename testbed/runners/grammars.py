"""Guided decoding: which tokens a request's grammar allows next, from llguidance."""

from __future__ import annotations

import json
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from testbed.core.errors import InputError, missing_extra
from testbed.core.plan import Ints, Sampling

_TOKENIZERS: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()  # by model: each takes a second


class Grammars:
    """A matcher for each slot, which follows whatever output it is asked about.

    So it rolls back over rejected drafts, and catches up after a preemption.
    """

    def __init__(self, model: Any) -> None:
        self._model = model
        self._matchers: dict[int, tuple[Any, list[int]]] = {}  # each with the tokens it has taken

    def forget(self, slot: int) -> None:
        self._matchers.pop(slot, None)

    def mask(self, slot: int, sampling: Sampling, output: Ints) -> Ints:
        """The bitmask of the tokens that may follow `output`: none, if it breaks the grammar."""
        assert sampling.guided
        if slot not in self._matchers:
            self._matchers[slot] = new_matcher(self._model, *sampling.guided), []
        matcher, taken = self._matchers[slot]
        tokens, mask = output.tolist(), np.zeros(-(-self._model.vocab_size // 32), np.int32)
        ended = next((i for i, t in enumerate(tokens) if t in self._model.end_tokens), None)
        tokens = tokens[:ended]  # under `ignore_eos`, only more end tokens can follow one
        same = min(len(taken), len(tokens))
        while taken[:same] != tokens[:same]:
            same -= 1
        if same < len(taken):
            matcher.rollback(len(taken) - same)
        valid = same + matcher.try_consume_tokens(tokens[same:])
        taken[:] = tokens[:valid]
        if valid == len(tokens) and ended is None:
            mask[:] = np.frombuffer(matcher.compute_bitmask(), np.int32)[: len(mask)]
        if valid == len(tokens) and matcher.is_accepting():
            for token in self._model.end_tokens:
                mask.view(np.uint32)[token // 32] |= 1 << token % 32
        return mask


def new_matcher(model: Any, kind: str, text: str, place: str = "guided") -> Any:
    """A matcher at its start, or an `InputError` that says what is wrong with the grammar."""
    if not (hasattr(type(model), "tokenizer") and model.has_text and model.end_tokens):
        raise InputError(f"{place} needs an hf model with a tokenizer and an end token")
    try:
        from llguidance import LLMatcher, grammar_from
    except ImportError as error:
        raise missing_extra("guided", "guided decoding", error) from error
    try:
        if kind == "json_schema":  # compact, or a small model may write spaces for ever
            grammar = LLMatcher.grammar_from_json_schema(text, {"whitespace_flexible": False})
        else:
            grammar = grammar_from(kind, json.loads(text) if kind == "choice" else text)  # type: ignore[arg-type]
        problem = LLMatcher.validate_grammar(grammar, _tokenizer(model))
    except ValueError as error:
        problem = str(error)
    if problem:
        raise InputError(f"{place}.{kind}: {problem.strip()}")
    return LLMatcher(_tokenizer(model), grammar, log_level=0)


def _tokenizer(model: Any) -> Any:
    from llguidance.hf import from_tokenizer

    if model not in _TOKENIZERS:
        _TOKENIZERS[model] = from_tokenizer(model.tokenizer, model.vocab_size, model.end_tokens[0])
    return _TOKENIZERS[model]
