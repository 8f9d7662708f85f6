"""Guided decoding: which tokens a request's grammar allows next, from llguidance."""

from __future__ import annotations

import json
from functools import cached_property
from typing import Any

import numpy as np

from testbed.core.errors import InputError, missing_extra
from testbed.core.plan import Ints, Sampling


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
            self._matchers[slot] = self.matcher(*sampling.guided), []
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

    def matcher(self, kind: str, text: str) -> Any:
        """A new matcher, or an `InputError` that says what is wrong with the grammar."""
        try:
            from llguidance import LLMatcher, grammar_from
        except ImportError as error:
            raise missing_extra("guided", "guided decoding", error) from error
        try:
            if kind == "json_schema":  # compact, or a small model may write spaces for ever
                grammar = LLMatcher.grammar_from_json_schema(text, {"whitespace_flexible": False})
            else:
                grammar = grammar_from(kind, json.loads(text) if kind == "choice" else text)  # type: ignore[arg-type]
            problem = LLMatcher.validate_grammar(grammar, self._tokenizer)
        except ValueError as error:
            problem = str(error)
        if problem:
            raise InputError(f"guided.{kind}: {problem.strip().splitlines()[0]}")
        return LLMatcher(self._tokenizer, grammar, log_level=0)

    @cached_property
    def _tokenizer(self) -> Any:
        from llguidance.hf import from_tokenizer

        model = self._model
        if not (hasattr(type(model), "tokenizer") and model.end_tokens):
            raise InputError("guided decoding needs an hf model with a tokenizer and an end token")
        return from_tokenizer(model.tokenizer, model.vocab_size, model.end_tokens[0])
