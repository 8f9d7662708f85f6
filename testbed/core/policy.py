"""The scheduling policies that a scenario can plug in. Each class is built as `Class()`."""

from collections.abc import Sequence
from typing import Any, Protocol


class RequestView(Protocol):
    """What a policy may read of a sequence, or of a beam search as a whole."""

    @property
    def id(self) -> str: ...
    @property
    def arrival_ns(self) -> int: ...
    @property
    def priority(self) -> int: ...
    @property
    def prompt_len(self) -> int: ...
    @property
    def max_tokens(self) -> int: ...
    @property
    def output_tokens(self) -> int: ...


class ReplicaView(Protocol):
    """What a router may read of a replica."""

    load: int  # sequences that wait or run there

    def cached_tokens(self, request: Any, /) -> int:
        """How many of the request's tokens its prefix cache holds."""


class QueuePolicy(Protocol):
    def key(self, request: RequestView, /) -> Any:
        """Taken once, as the request enters the queue. The least goes first.

        Among equal keys, preempted requests go first and the others in order of entry.
        """


class PreemptionPolicy(Protocol):
    def victim(self, running: Sequence[RequestView], /) -> int:
        """The index of the request to preempt. `running` is in order of admission."""


class Router(Protocol):
    def route(self, request: RequestView, replicas: Sequence[ReplicaView], /) -> int:
        """The index of the replica that gets the request. Only live replicas are listed."""
