"""What a scenario's policies see, and the methods that they have."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from testbed.core.errors import InputError
from testbed.core.request import EngineRequest
from testbed.core.scheduler import Scheduler


class RequestView:
    """A sequence, or a beam search as a whole."""

    __slots__ = ("_lookup", "_output_tokens", "_request")

    def __init__(
        self, request: EngineRequest, output_tokens: int, lookup: Callable[[], int] | None = None
    ) -> None:
        self._request, self._output_tokens, self._lookup = request, output_tokens, lookup

    id = property(lambda self: self._request.source.id)
    arrival_ns = property(lambda self: self._request.source.arrival_ns)
    prompt_len = property(lambda self: self._request.source.prompt_len)
    priority = property(lambda self: self._request.priority)
    tenant = property(lambda self: self._request.tenant)
    max_tokens = property(lambda self: self._request.max_tokens)
    output_tokens = property(lambda self: self._output_tokens)

    @property
    def cached_tokens(self) -> int:
        """How many of its tokens the replica's prefix cache holds now."""
        if self._lookup is None:
            raise InputError("a request has no replica yet: ask replica.cached_tokens(request)")
        return self._lookup()


class ReplicaView:
    __slots__ = ("_load", "_now_ns", "_scheduler")

    def __init__(self, scheduler: Scheduler, load: int, now_ns: int) -> None:
        self._scheduler, self._load, self._now_ns = scheduler, load, now_ns

    load = property(lambda self: self._load, doc="The sequences that wait or run there.")
    now_ns = property(lambda self: self._now_ns)

    @property
    def free_blocks(self) -> int:
        """Those that no sequence uses, whether cached or not."""
        return sum(self._scheduler.usage()[1:])

    @property
    def queued_tokens(self) -> int:
        """The tokens of the waiting sequences."""
        return self._scheduler.queued_tokens()

    def cached_tokens(self, request: RequestView, /) -> int:
        """How many of the request's tokens its prefix cache holds."""
        return self._scheduler.cached_tokens(request._request)


class QueuePolicy(Protocol):
    """It has `key`, `rank` or both. Any policy may have `admitted`."""

    def key(self, request: RequestView, /) -> Any:
        """Taken once, as the request enters the queue. The least goes first.

        Among equal keys, preempted requests go first and the others in order of entry.
        """

    def rank(self, waiting: Sequence[RequestView], replica: ReplicaView, /) -> Sequence[Any]:
        """A value for each request, whenever one could be admitted. The least is tried.

        `waiting` is in the order of `key`, which decides among equal values.
        """

    def admitted(self, request: RequestView, /) -> None:
        """The request has left the queue for the first time."""


class PreemptionPolicy(Protocol):
    def victim(self, running: Sequence[RequestView], /) -> int:
        """The index of the request to preempt. `running` is in order of admission."""


class Router(Protocol):
    def route(self, request: RequestView, replicas: Sequence[ReplicaView], /) -> int:
        """The index of the replica that gets the request. Only live replicas are listed."""
