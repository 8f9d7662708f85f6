"""From logits to tokens outside the model's own loop, through any sampler."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from testbed.core.errors import InputError
from testbed.core.outputs import StepLogprobs
from testbed.core.plan import FAILED, NO_TOKEN, Ints, Sampler, Sampling
from testbed.runners.grammars import Grammars
from testbed.runners.states import RequestStates, bitmask, logprob_mode
from testbed.sampling import Sampler as BuiltInSampler
from testbed.sampling.arrays import to_numpy

_HISTORY_SETTINGS = (
    "repetition_penalty",
    "presence_penalty",
    "frequency_penalty",
    "no_repeat_ngram_size",
    "min_tokens",
)
_DEFAULTS = Sampling()


class Draw(NamedTuple):
    """A token to be drawn for a slot, from a row of logits, into a column of the output."""

    column: int
    slot: int
    source: int


def edit_arguments(
    states: RequestStates, slots: Sequence[int], settings: list[Sampling], ahead: int = 0
) -> dict[str, Any]:
    """The sampler's arguments for bias, penalties and bans, less those that no row uses."""
    arguments: dict[str, Any] = {}
    for name in _HISTORY_SETTINGS:
        values = [getattr(sampling, name) for sampling in settings]
        if any(value != getattr(_DEFAULTS, name) for value in values):
            arguments[name] = np.array(values)
    if "min_tokens" in arguments:
        arguments["end_tokens"] = [[t for t in s.end_tokens if t < states.vocab] for s in settings]
        if not any(arguments["end_tokens"]):
            del arguments["min_tokens"], arguments["end_tokens"]
    if arguments:
        lengths = (states.history.lengths[slots] + ahead).astype(np.int32)
        arguments["history"] = history = np.zeros((len(slots), lengths.max()), np.int32)
        for line, slot, length in zip(history, slots, lengths, strict=True):
            line[:length] = states.tokens(slot, ahead)
        arguments["history_len"] = lengths
        arguments["prompt_len"] = states.records["prompt_len"][slots]
    if any(sampling.logit_bias for sampling in settings):
        arguments["logit_bias"] = [dict(sampling.logit_bias) for sampling in settings]
    if any(sampling.allowed_tokens is not None for sampling in settings):
        masks = [bitmask(sampling.allowed_tokens, states.vocab) for sampling in settings]
        arguments["allowed_bitmask"] = np.stack(masks)
    return arguments


class HostSampler:
    """Makes one sampler call for each set of rows that can share one.

    The built-in sampler takes logits where they are. Any other gets NumPy arrays.
    """

    def __init__(
        self,
        states: RequestStates,
        grammars: Grammars,
        built_in: BuiltInSampler,
        plug_in: Sampler | None,
    ) -> None:
        self._states, self._grammars = states, grammars
        self._built_in, self._plug_in = built_in, plug_in

    def draw(
        self,
        logits: Any,
        draws: Sequence[Draw],
        place: int,
        forced: Mapping[int, int],
        tokens: Ints,
        logprobs: StepLogprobs | None,
    ) -> None:
        """Fill line `place` of `tokens` and `logprobs`. The history grows by so many drafts."""
        if self._plug_in:
            logits = to_numpy(logits)
        for is_forced, members, settings in self._calls(draws, forced):
            columns, slots, sources = map(list, zip(*members, strict=True))
            arguments = self._arguments(slots, settings, place)
            if sources != list(range(len(logits))):
                arguments["indices"] = np.array(sources, np.int32)
            sampler = self._built_in if is_forced else self._plug_in or self._built_in
            result = sampler(logits, **arguments)
            drawn = to_numpy(getattr(result, "tokens", result))
            tokens[place, columns] = np.where(
                (drawn < 0) | (drawn >= logits.shape[1]), FAILED, drawn
            )
            if logprobs and "logprobs" in arguments:
                _copy_logprobs(result, settings, logprobs, place, columns)

    def verify(
        self,
        logits: Any,
        draws: Sequence[Draw],
        sources: Mapping[int, list[int]],
        drafts: Mapping[int, list[int]],
        tokens: Ints,
        logprobs: StepLogprobs | None,
    ) -> list[Draw]:
        """Have `testbed.verify` fill all lines of the rows that it can judge; return the others.

        It is no plug-in's, lists no top logprobs, and gives no tokens for a row that fails late.
        """
        states, places = self._states, len(tokens)
        judged = [
            draw
            for draw in draws
            if draw.slot in drafts and drafts[draw.slot][0] >= 0
            if not (self._plug_in or states.sampling[draw.slot].top_logprobs)
        ]
        for _, members, settings in self._calls(judged, {}):
            columns, slots, _ = map(list, zip(*members, strict=True))
            arguments = self._arguments(slots, settings, 0)
            rows = [(sources[slot] + sources[slot][-1:] * places)[:places] for slot in slots]
            if "allowed_bitmask" in arguments:
                masks = arguments["allowed_bitmask"][:, None].repeat(places, 1)
                arguments["allowed_bitmask"] = masks
                for i, slot in enumerate(slots):
                    for place in range(1, len(sources[slot])):
                        masks[i, place] = self._mask(slot, settings[i], place)
            proposed = np.array([drafts[slot][:-1] for slot in slots], np.int32).clip(min=-1)
            result = self._built_in.verify(logits[rows, :], proposed, **arguments)
            drawn = to_numpy(result.tokens).T
            tokens[:, columns] = np.where(drawn < 0, NO_TOKEN, drawn)
            if logprobs and "logprobs" in arguments:
                logprobs.sampled[:, columns] = to_numpy(result.logprobs).T
        return [draw for draw in draws if tokens[0, draw.column] == NO_TOKEN]

    def foresee(self, logits: Any, slot: int, place: int) -> int:
        """What the built-in sampler draws from one row at a place, for the seeded proposer."""
        arguments = self._arguments([slot], [self._states.sampling[slot]], place)
        return int(to_numpy(self._built_in(logits[None], **arguments).tokens)[0])

    def _calls(
        self, draws: Sequence[Draw], forced: Mapping[int, int]
    ) -> Iterator[tuple[bool, Sequence[Draw], list[Sampling]]]:
        """The rows that can share a call: whether they are forced, their draws and settings."""
        calls: dict[tuple[Any, ...], dict[Draw, Sampling]] = defaultdict(dict)
        for draw in draws:
            s = self._states.sampling[draw.slot]
            if is_forced := draw.slot in forced:
                only = (forced[draw.slot],)
                s = Sampling(allowed_tokens=only, logprobs=s.logprobs, top_logprobs=s.top_logprobs)
            edited = s.edits_logits or bool(s.guided)
            calls[is_forced, s.filter_order, s.algorithm, logprob_mode(s), edited][draw] = s
        return ((key[0], list(members), list(members.values())) for key, members in calls.items())

    def _mask(self, slot: int, sampling: Sampling, ahead: int) -> Ints:
        states = self._states
        mask = bitmask(sampling.allowed_tokens, states.vocab)
        if sampling.guided:
            output = states.tokens(slot, ahead)[states.records["prompt_len"][slot] :]
            return mask & self._grammars.mask(slot, sampling, output)
        return mask

    def _arguments(self, slots: list[int], settings: list[Sampling], ahead: int) -> dict[str, Any]:
        states, first = self._states, settings[0]
        records = states.records[slots]
        names = "temperature", "top_k", "top_p", "min_p", "seed"
        arguments: dict[str, Any] = {name: records[name].copy() for name in names}
        lengths = (states.history.lengths[slots] + ahead).astype(np.int32)
        arguments["position"] = lengths - records["prompt_len"]
        for name in ("filter_order", "algorithm"):
            if getattr(first, name) != getattr(_DEFAULTS, name):
                arguments[name] = getattr(first, name)
        if mode := logprob_mode(first):
            arguments["logprobs"] = mode
            if most := max(sampling.top_logprobs for sampling in settings):
                arguments["top_logprobs"] = most
        if any(sampling.edits_logits for sampling in settings):
            arguments |= edit_arguments(states, slots, settings, ahead)
        if any(sampling.guided for sampling in settings):
            masks = [self._mask(slot, s, ahead) for slot, s in zip(slots, settings, strict=True)]
            arguments["allowed_bitmask"] = np.stack(masks)
        return arguments


def _copy_logprobs(
    result: Any, settings: list[Sampling], out: StepLogprobs, line: int, columns: list[int]
) -> None:
    out.sampled[line, columns] = to_numpy(result.logprobs)
    if not any(sampling.top_logprobs for sampling in settings):
        return
    if getattr(result, "top_tokens", None) is None:
        raise InputError("a request asks for top_logprobs, but the sampler returned none")
    tokens, values = to_numpy(result.top_tokens), to_numpy(result.top_logprobs)
    for i, (column, sampling) in enumerate(zip(columns, settings, strict=True)):
        n = min(sampling.top_logprobs, tokens.shape[1])
        out.top_tokens[line, column, :n] = tokens[i, :n]
        out.top_logprobs[line, column, :n] = values[i, :n]
