"""A scenario's requests as one lazy stream, in order of arrival."""

import heapq
from collections import Counter
from collections.abc import Iterator
from operator import attrgetter
from typing import Any, Protocol

import numpy as np

from testbed.core.errors import InputError
from testbed.core.request import Request
from testbed.scenario import draws
from testbed.scenario.fields import to_ns
from testbed.scenario.prompts import GivenPrompt, HashedPrompt, RandomPrompt, text_key
from testbed.scenario.schema import Scenario
from testbed.scenario.vocabulary import tokens_outside
from testbed.scenario.workload_schema import (
    ManyRequests,
    RequestOptions,
    Stream,
    Trace,
    Variant,
)
from testbed.traces.formats import TraceRows, read_trace


class Vocabulary(Protocol):
    """What the workload needs of a model."""

    @property
    def vocab_size(self) -> int: ...

    def encode(self, text: str) -> list[int]: ...


class Workload:
    """Reads the trace at once, so that a bad one stops a run before it starts."""

    def __init__(self, scenario: Scenario) -> None:
        self._scenario = scenario
        section = scenario.workload
        self._rows = read_trace(section.trace) if section.trace else None
        self.trace_report: dict[str, Any] | None = self._rows.report if self._rows else None
        self.total = (  # an estimate, where a stream has a duration
            len(section.requests)
            + sum(stream.expected_count() for stream in section.streams)
            + (len(self._rows.arrival_ns) if self._rows else 0)
        )

    def requests(self, model: Vocabulary) -> Iterator[Request]:
        """The same requests on every call."""
        for place, problem in tokens_outside(self._scenario, model.vocab_size):
            raise InputError(f"{'.'.join(map(str, place))}: {problem}")
        section = self._scenario.workload
        explicit = self._explicit(model)
        sources = [
            self._generated(stream, stream.name or f"s{number}", model.vocab_size)
            for number, stream in enumerate(section.streams)
        ]
        if section.trace and self._rows:
            sources.append(self._replayed(section.trace, self._rows, model.vocab_size))
        merged = heapq.merge(explicit, *sources, key=attrgetter("arrival_ns"))
        if not explicit:
            return iter(merged)
        return _count_submissions(iter(merged), {request.id for request in explicit})

    def _explicit(self, model: Vocabulary) -> list[Request]:
        placed = []
        batch_starts: dict[tuple[str, int], int] = {}
        for number, spec in enumerate(self._scenario.workload.requests):
            name, arrival_ns = spec.id or f"request-{number}", to_ns(spec.at_ms)
            sizes, options = (spec.prompt_len or 0, spec.max_tokens), _options(self._scenario, spec)
            shared = _seed_key(self._scenario), model.vocab_size
            request = _request(name, arrival_ns, *sizes, options, *shared)
            request.batch = spec.batch
            if spec.prompt is not None:
                ids = model.encode(spec.prompt) if isinstance(spec.prompt, str) else spec.prompt
                if not ids:
                    raise InputError(f"request {name!r}: its prompt has no tokens")
                request.recipe, request.prompt_len = GivenPrompt(ids), len(ids)
            # The members of a batch become neighbours.
            start = (
                batch_starts.setdefault((spec.batch, arrival_ns), number) if spec.batch else number
            )
            placed.append((arrival_ns, start, number, request))
        return [request for *_, request in sorted(placed)]

    def _generated(self, stream: Stream, name: str, vocab_size: int) -> Iterator[Request]:
        seed = self._scenario.seed
        gaps, prompts, outputs, groups, shares = (
            draws.generator(seed, name, what)
            for what in ("gaps", "prompts", "outputs", "groups", "shares")
        )
        maker, prefix = _Maker(self._scenario, stream, name, vocab_size), stream.prefix
        for times in draws.arrivals_ns(stream, gaps):
            size = len(times)
            requests = maker.make(
                times,
                draws.lengths(stream.prompt_len, size, prompts),
                draws.lengths(stream.max_tokens, size, outputs),
            )
            if prefix:
                chosen = groups.randint(0, prefix.groups, size, dtype=np.int64).tolist()
                for row in np.flatnonzero(shares.random_sample(size) < prefix.share).tolist():
                    keys = text_key(requests[row].id), text_key(f"{name} prefix {chosen[row]}")
                    requests[row].recipe = RandomPrompt(vocab_size, *keys, prefix.length)
            yield from requests

    def _replayed(self, trace: Trace, rows: TraceRows, vocab_size: int) -> Iterator[Request]:
        maker = _Maker(self._scenario, trace, trace.name or "trace", vocab_size)
        for first in range(0, len(rows.arrival_ns), draws.CHUNK):
            part = slice(first, first + draws.CHUNK)
            requests = maker.make(
                rows.arrival_ns[part], rows.prompt_len[part], rows.output_len[part]
            )
            starts, counts = rows.hash_start[part].tolist(), rows.hash_count[part].tolist()
            for request, start, count in zip(requests, starts, counts, strict=True):
                if count > 0:
                    ids = rows.hash_ids[start : start + count]
                    request.recipe = HashedPrompt(vocab_size, ids, rows.hash_block_size)
            yield from requests


def _options(scenario: Scenario, *layers: RequestOptions) -> RequestOptions:
    """Each layer's written keys over those of the one before."""
    keys: dict[str, Any] = {"sampling": scenario.sampling}
    for layer in layers:
        written = layer.model_fields_set & RequestOptions.model_fields.keys()
        sampling = layer.sampling.over(keys["sampling"])
        keys |= {key: getattr(layer, key) for key in written} | {"sampling": sampling}
    return RequestOptions.model_construct(**keys)


def _request(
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


def _seed_key(scenario: Scenario) -> int:
    return text_key(f"seed {scenario.seed}")


class _Maker:
    """Numbers the requests of a stream or a trace, and draws their settings and aborts."""

    def __init__(self, scenario: Scenario, spec: ManyRequests, name: str, vocab_size: int) -> None:
        self._spec, self._name, self._vocab_size = spec, name, vocab_size
        self._seed_key = _seed_key(scenario)
        variants = spec.mix or [Variant()]
        self._choices = [_options(scenario, spec, variant) for variant in variants]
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
            _request(f"{self._name}-{number}", at, prompt, output, self._choices[choice], *shared)
            for number, (at, prompt, output, choice) in rows
        ]
        self._made += size
        if aborts := self._spec.aborts:
            odds, moments = self._aborts.random_sample((size, 2)).T
            for row in np.flatnonzero(odds < aborts.share).tolist():
                request = requests[row]
                at_ns = request.arrival_ns + to_ns(float(moments[row]) * aborts.within_ms)
                request.abort_ns = (
                    at_ns if request.abort_ns is None else min(at_ns, request.abort_ns)
                )
        return requests


def _count_submissions(requests: Iterator[Request], reusable: set[str]) -> Iterator[Request]:
    seen: Counter[str] = Counter()
    for request in requests:
        if request.id in reusable:
            request.submission = seen[request.id]
            seen[request.id] += 1
        yield request
