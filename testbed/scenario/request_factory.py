"""Gives requests their ids, settings, seeds and aborts."""

from typing import Any

import numpy as np
from numpy.random import RandomState

from testbed.core.request import Request
from testbed.scenario import draws
from testbed.scenario.fields import to_ns
from testbed.scenario.prompts import RandomPrompt, text_key
from testbed.scenario.request_schema import RequestOptions
from testbed.scenario.schema import Scenario
from testbed.scenario.workload_schema import ManyRequests, Stream, Variant


def merged_options(scenario: Scenario, *layers: RequestOptions) -> RequestOptions:
    """Each layer's written keys over those of the one before."""
    keys: dict[str, Any] = {"sampling": scenario.sampling}
    for layer in layers:
        written = layer.model_fields_set & RequestOptions.model_fields.keys()
        sampling = layer.sampling.over(keys["sampling"])
        keys |= {key: getattr(layer, key) for key in written} | {"sampling": sampling}
    return RequestOptions.model_construct(**keys)


def new_request(
    name: str,
    arrival_ns: int,
    prompt_len: int,
    max_tokens: int,
    options: RequestOptions,
    seed_key: int,
    vocab_size: int,
) -> Request:
    """With the prompt and the seed that follow from its id."""
    key, seed = text_key(name), options.sampling.seed
    seed = key ^ seed_key if seed is None else seed
    recipe = RandomPrompt(vocab_size, key)
    request = Request(name, 0, arrival_ns, prompt_len, max_tokens, seed, options, recipe)
    if options.abort_after_ms is not None:
        request.abort_ns = arrival_ns + to_ns(options.abort_after_ms)
    return request


def seed_key_of(scenario: Scenario) -> int:
    return text_key(f"seed {scenario.seed}")


class RequestFactory:
    """Numbers the requests of a stream or a trace, and draws their settings and aborts."""

    def __init__(self, scenario: Scenario, spec: ManyRequests, name: str, vocab_size: int) -> None:
        self._spec, self._name, self._vocab_size = spec, name, vocab_size
        self._seed_key = seed_key_of(scenario)
        variants = spec.mix or [Variant()]
        self._choices = [merged_options(scenario, spec, variant) for variant in variants]
        self._weights = [variant.weight for variant in variants]
        self._mix = draws.generator(scenario.seed, name, "mix")
        self._aborts = draws.generator(scenario.seed, name, "aborts")
        self._made = 0

    def make(self, times_ns: Any, prompt_lens: Any, output_lens: Any) -> list[Request]:
        size, shared = len(times_ns), (self._seed_key, self._vocab_size)
        chosen = draws.weighted(self._weights, size, self._mix)
        columns = (times_ns + to_ns(self._spec.start_ms), prompt_lens, output_lens, chosen)
        rows = enumerate(zip(*(column.tolist() for column in columns), strict=True), self._made)
        requests = [
            new_request(
                f"{self._name}-{number}", at, prompt, output, self._choices[choice], *shared
            )
            for number, (at, prompt, output, choice) in rows
        ]
        self._made += size
        self._draw_aborts(requests, self._aborts)
        return requests

    def later_turns(self, first: Request, stream: Stream) -> list[Request]:
        """With the settings of `first`. They have their own generator, and so shift no draw."""
        size, shared = stream.turns - 1, (first.options, self._seed_key, self._vocab_size)
        random = draws.generator(self._seed_key, first.id, "turns")
        prompts = draws.lengths(stream.prompt_len, size, random).tolist()
        outputs = draws.lengths(stream.max_tokens, size, random).tolist()
        requests = [
            new_request(f"{first.id}-t{turn}", 0, prompt, output, *shared)
            for turn, (prompt, output) in enumerate(zip(prompts, outputs, strict=True), 1)
        ]
        self._draw_aborts(requests, random)
        return requests

    def _draw_aborts(self, requests: list[Request], random: RandomState) -> None:
        if aborts := self._spec.aborts:
            odds, moments = random.random_sample((len(requests), 2)).T
            for row in np.flatnonzero(odds < aborts.share).tolist():
                request = requests[row]
                at_ns = request.arrival_ns + to_ns(float(moments[row]) * aborts.within_ms)
                request.abort_ns = (
                    at_ns if request.abort_ns is None else min(at_ns, request.abort_ns)
                )
