"""A scenario's requests as one lazy stream, in order of arrival."""

import heapq
import re
from collections import Counter
from collections.abc import Iterator
from itertools import chain
from operator import attrgetter
from typing import Any, Protocol

import numpy as np

from testbed.core.errors import InputError
from testbed.core.request import Request
from testbed.scenario import draws
from testbed.scenario.fields import to_ns
from testbed.scenario.prompts import GivenPrompt, HashedPrompt, RandomPrompt, text_key
from testbed.scenario.request_factory import (
    RequestFactory,
    merged_options,
    new_request,
    seed_key_of,
)
from testbed.scenario.schema import HfModel, Scenario
from testbed.scenario.sessions import ClosedLoop, ExpectedOutput, NextTurn, Session
from testbed.scenario.vocabulary import tokens_outside
from testbed.scenario.workload_schema import Stream, Trace, WorkloadSection
from testbed.traces.formats import read_trace
from testbed.traces.rows import TraceRows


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
        tokenizer = scenario.model.name if isinstance(scenario.model, HfModel) else None
        self._rows = read_trace(section.trace, tokenizer) if section.trace else None
        self.notes = self._rows.notes if self._rows else []
        self.trace_report: dict[str, Any] | None = self._rows.report if self._rows else None
        # Whether the end of a request can bring another, which any replica may get.
        self.reacts = any(stream.concurrency or stream.turns > 1 for stream in section.streams)
        if section.trace and (rows := self._rows):
            self.reacts |= rows.waits or rows.only_new_tokens or bool(section.trace.concurrency)
        if self.reacts:
            _refuse_shared_ids(section)
        self.total = (  # an estimate, where a stream has a duration
            len(section.requests)
            + sum(stream.expected_count() for stream in section.streams)
            + (len(self._rows.arrival_ns) if self._rows else 0)
        )

    def requests(self, model: Vocabulary) -> Iterator[Request]:
        """The same on every call. Those that wait for another are among its `followers`."""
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
            sizes = spec.prompt_len or 0, spec.max_tokens
            options = merged_options(self._scenario, spec)
            shared = seed_key_of(self._scenario), model.vocab_size
            request = new_request(name, arrival_ns, *sizes, options, *shared)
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
        factory = RequestFactory(self._scenario, stream, name, vocab_size)
        requests = self._first_turns(stream, name, factory, vocab_size)
        sessions = (_with_later_turns(first, stream, factory) for first in requests)
        if not stream.concurrency:
            return (session[0] for session in sessions)
        start_ns = to_ns(stream.start_ms)
        end_ns = None if stream.duration_ms is None else start_ns + to_ns(stream.duration_ms)
        return ClosedLoop(sessions, end_ns).start(stream.concurrency, start_ns)

    def _first_turns(
        self, stream: Stream, name: str, factory: RequestFactory, vocab_size: int
    ) -> Iterator[Request]:
        gaps, prompts, outputs, groups, shares = (
            draws.generator(self._scenario.seed, name, what)
            for what in ("gaps", "prompts", "outputs", "groups", "shares")
        )
        for times in (
            draws.arrivals_ns(stream, gaps) if stream.rate else draws.unpaced(stream.count)
        ):
            size = len(times)
            requests = factory.make(
                times,
                draws.lengths(stream.prompt_len, size, prompts),
                draws.lengths(stream.max_tokens, size, outputs),
            )
            if prefix := stream.prefix:
                chosen = groups.randint(0, prefix.groups, size, dtype=np.int64).tolist()
                for row in np.flatnonzero(shares.random_sample(size) < prefix.share).tolist():
                    keys = text_key(requests[row].id), text_key(f"{name} prefix {chosen[row]}")
                    requests[row].recipe = RandomPrompt(vocab_size, *keys, prefix.length)
            yield from requests

    def _replayed(self, trace: Trace, rows: TraceRows, vocab_size: int) -> Iterator[Request]:
        name, start_ns = trace.name or "trace", to_ns(trace.start_ms)
        requests = _of_rows(
            rows, RequestFactory(self._scenario, trace, name, vocab_size), vocab_size
        )
        sessions: Iterator[Session] = ([request] for request in requests)
        if rows.waits or rows.only_new_tokens:
            sessions = iter(_linked(list(requests), rows, vocab_size))
        if trace.concurrency:
            yield from ClosedLoop(sessions, None).start(trace.concurrency, start_ns)
        elif trace.rate:
            poisson = Stream(rate=trace.rate, count=len(rows.arrival_ns), prompt_len=1)
            times = draws.arrivals_ns(poisson, draws.generator(self._scenario.seed, name, "gaps"))
            for (first, *_), time_ns in zip(sessions, chain.from_iterable(times), strict=False):
                first.move_to(start_ns + int(time_ns))
                yield first
        else:
            yield from (session[0] for session in sessions)


def _with_later_turns(first: Request, stream: Stream, factory: RequestFactory) -> Session:
    if stream.turns == 1:
        return [first]
    session = [first, *factory.later_turns(first, stream)]
    for turn, request in enumerate(session):
        request.session, request.turn = first.id, turn
        if turn:
            session[turn - 1].followers = (NextTurn(request, to_ns(stream.think_ms), True),)
    return session


def _of_rows(rows: TraceRows, factory: RequestFactory, vocab_size: int) -> Iterator[Request]:
    for first in range(0, len(rows.arrival_ns), draws.CHUNK):
        part = slice(first, first + draws.CHUNK)
        requests = factory.make(rows.arrival_ns[part], rows.prompt_len[part], rows.output_len[part])
        starts, counts = rows.hash_start[part].tolist(), rows.hash_count[part].tolist()
        for request, start, count in zip(requests, starts, counts, strict=True):
            if count > 0:
                ids, size = rows.hash_ids[start : start + count], rows.hash_block_size
                request.recipe = (
                    HashedPrompt(vocab_size, ids, size) if size else GivenPrompt(ids % vocab_size)
                )
        for row, request in enumerate(requests, first) if rows.turns else ():
            if turn := rows.turns.get(row):
                request.session, request.turn = turn.session, turn.number
        yield from requests


def _linked(requests: list[Request], rows: TraceRows, vocab_size: int) -> list[Session]:
    """Each request that has a time of its own, with the turns that wait for it."""
    sessions: list[Session] = [[request] for request in requests]
    for row, turn in rows.turns.items():
        if turn.before < 0:
            continue
        before, request = requests[turn.before], requests[row]
        if turn.delay_ns is not None:
            before.followers += (NextTurn(request, turn.delay_ns, rows.only_new_tokens),)
            sessions[row] = sessions[turn.before]
            sessions[row].append(request)
        elif rows.only_new_tokens:
            ExpectedOutput(before, request, vocab_size)
    return [each for each, request in zip(sessions, requests, strict=True) if each[0] is request]


def _refuse_shared_ids(section: WorkloadSection) -> None:
    """Submissions of an id are counted ahead, which needs to know the order of their arrivals."""
    generated = re.compile(rf"({'|'.join(map(re.escape, section.names()))})-\d+(-t\d+)?")
    for request in section.requests:
        if generated.fullmatch(request.id or ""):
            raise InputError(
                f"request {request.id!r}: beside a closed loop or turns that wait, "
                "it cannot share an id with a stream or a trace"
            )


def _count_submissions(requests: Iterator[Request], reusable: set[str]) -> Iterator[Request]:
    seen: Counter[str] = Counter()
    for request in requests:
        if request.id in reusable:
            request.submission = seen[request.id]
            seen[request.id] += 1
        yield request
