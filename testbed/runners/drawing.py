"""From a step's logits to tokens, through any sampler and with each request's own settings."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import numpy as np

from testbed.core.errors import InputError
from testbed.core.plan import FAILED, Ints, Logprobs, Sampler, Sampling, Sequences
from testbed.sampling.arrays import to_numpy

_HISTORY_SETTINGS = (
    "repetition_penalty",
    "presence_penalty",
    "frequency_penalty",
    "no_repeat_ngram_size",
    "min_tokens",
)
_DEFAULTS = Sampling()


@lru_cache(maxsize=256)
def _bitmask(allowed: tuple[int, ...] | None, vocab: int) -> Ints:
    bits = np.full(-(-vocab // 32) * 32, allowed is None)
    if allowed:
        if not 0 <= min(allowed) <= max(allowed) < vocab:
            raise InputError(f"allowed_tokens must lie in the vocabulary of {vocab}")
        bits[list(allowed)] = True
    return np.packbits(bits, bitorder="little").view(np.int32)


def edit_arguments(
    sequences: Sequences, slots: Ints, settings: list[Sampling], vocab: int
) -> dict[str, Any]:
    """The sampler's arguments for bias, penalties and bans, less those that no row uses."""
    arguments: dict[str, Any] = {}
    for name in _HISTORY_SETTINGS:
        values = [getattr(sampling, name) for sampling in settings]
        if any(value != getattr(_DEFAULTS, name) for value in values):
            arguments[name] = np.array(values)
    if "min_tokens" in arguments:
        # A stop id outside the vocabulary is never drawn, so it needs no ban.
        arguments["end_tokens"] = [[t for t in s.end_tokens if t < vocab] for s in settings]
        if not any(arguments["end_tokens"]):
            del arguments["min_tokens"], arguments["end_tokens"]
    if arguments:
        lengths = sequences.length[slots]
        arguments["history"] = sequences.tokens[slots, : lengths.max()]
        arguments["history_len"] = lengths
        arguments["prompt_len"] = sequences.prompt_len[slots]
    if any(sampling.logit_bias for sampling in settings):
        arguments["logit_bias"] = [dict(sampling.logit_bias) for sampling in settings]
    if any(sampling.allowed_tokens is not None for sampling in settings):
        masks = [_bitmask(sampling.allowed_tokens, vocab) for sampling in settings]
        arguments["allowed_bitmask"] = np.stack(masks)
    return arguments


def _logprob_mode(sampling: Sampling) -> str | None:
    return sampling.logprobs or ("raw" if sampling.top_logprobs else None)


class Drawer:
    """Makes one sampler call for each set of rows that can share one.

    The built-in sampler takes logits where they are. Any other gets NumPy arrays.
    """

    def __init__(self, sequences: Sequences, sampler: Sampler | None, built_in: Sampler) -> None:
        self._sequences, self._sampler, self._built_in = sequences, sampler, built_in

    def draw(
        self,
        logits: Any,
        slots: Ints,
        sources: Ints,
        forced: Mapping[int, int],
        logprobs: dict[int, Logprobs],
    ) -> Ints:
        """A token for each slot from row `sources[i]` of `logits`; fills in `logprobs`."""
        calls: dict[tuple[Any, ...], list[int]] = defaultdict(list)
        settings = []
        for i, slot in enumerate(slots.tolist()):
            s = self._sequences.sampling[slot]
            if slot in forced:
                s = Sampling(
                    allowed_tokens=(forced[slot],), logprobs=s.logprobs, top_logprobs=s.top_logprobs
                )
            settings.append(s)
            key = (slot in forced, s.filter_order, s.algorithm, _logprob_mode(s), s.edits_logits)
            calls[key].append(i)
        if self._sampler:
            logits = to_numpy(logits)
        tokens = np.empty(len(slots), np.int32)
        for (is_forced, *_), members in calls.items():
            sampler = self._built_in if is_forced else self._sampler or self._built_in
            group = [settings[i] for i in members]
            arguments = self._arguments(slots[members], sources[members], group, logits.shape)
            result = sampler(logits, **arguments)
            tokens[members] = to_numpy(getattr(result, "tokens", result))
            if "logprobs" in arguments:
                logprobs.update(zip(slots[members].tolist(), _logprobs(result, group), strict=True))
        tokens[(tokens < 0) | (tokens >= logits.shape[1])] = FAILED
        return tokens

    def _arguments(
        self, slots: Ints, sources: Ints, settings: list[Sampling], shape: tuple[int, int]
    ) -> dict[str, Any]:
        records, first = self._sequences.records[slots], settings[0]
        arguments: dict[str, Any] = {
            name: records[name].copy()
            for name in ("temperature", "top_k", "top_p", "min_p", "seed")
        }
        arguments["position"] = records["length"] - records["prompt_len"]
        if len(sources) != shape[0] or (sources != np.arange(len(sources))).any():
            arguments["indices"] = sources
        for name in ("filter_order", "algorithm"):
            if getattr(first, name) != getattr(_DEFAULTS, name):
                arguments[name] = getattr(first, name)
        if mode := _logprob_mode(first):
            arguments["logprobs"] = mode
            if most := max(sampling.top_logprobs for sampling in settings):
                arguments["top_logprobs"] = most
        if first.edits_logits:
            arguments |= edit_arguments(self._sequences, slots, settings, shape[1])
        return arguments


def _logprobs(result: Any, settings: list[Sampling]) -> list[Logprobs]:
    drawn = to_numpy(result.logprobs).tolist()
    if not any(sampling.top_logprobs for sampling in settings):
        return [Logprobs(logprob, (), ()) for logprob in drawn]
    if getattr(result, "top_tokens", None) is None:
        raise InputError("a request asks for top_logprobs, but the sampler returned none")
    tokens, values = to_numpy(result.top_tokens).tolist(), to_numpy(result.top_logprobs).tolist()
    found = []
    for i, sampling in enumerate(settings):
        n = sum(token >= 0 for token in tokens[i][: sampling.top_logprobs])
        found.append(Logprobs(drawn[i], tuple(tokens[i][:n]), tuple(values[i][:n])))
    return found
