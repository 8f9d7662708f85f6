"""Finds token ids in a scenario that the model does not have."""

from collections.abc import Iterable, Iterator
from itertools import chain

from testbed.scenario.fields import Place
from testbed.scenario.request_schema import ExplicitRequest, Sampling
from testbed.scenario.schema import Scenario


def tokens_outside(scenario: Scenario, vocab_size: int) -> Iterator[tuple[Place, str]]:
    for place, tokens in _token_lists(scenario):
        if (largest := max(tokens, default=0)) >= vocab_size:
            yield place, f"token {largest} is outside the vocabulary of {vocab_size}"


def _token_lists(scenario: Scenario) -> Iterator[tuple[Place, Iterable[int]]]:
    yield from _in_sampling((), scenario.sampling)
    yield ("thinking", "start_token"), [scenario.thinking.start_token or 0]
    yield ("thinking", "end_tokens"), scenario.thinking.end_tokens or ()
    for place, options in scenario.workload.all_options():
        yield from _in_sampling(place, options.sampling)
        yield (*place, "stop_token_ids"), options.stop_token_ids
        yield (*place, "stop_sequences"), chain.from_iterable(options.stop_sequences)
        if isinstance(options, ExplicitRequest) and isinstance(options.prompt, list):
            yield (*place, "prompt"), options.prompt


def _in_sampling(place: Place, sampling: Sampling) -> Iterator[tuple[Place, Iterable[int]]]:
    yield (*place, "sampling", "logit_bias"), sampling.logit_bias
    yield (*place, "sampling", "allowed_tokens"), sampling.allowed_tokens or ()
