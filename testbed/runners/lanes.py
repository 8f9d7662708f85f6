"""How dispatch workers read tokens that are already on the host."""

from __future__ import annotations

from collections.abc import Callable

from testbed.core.plan import Ints


class HostLane:
    def __init__(self, last_tokens: Callable[[], Ints]) -> None:
        self._last_tokens = last_tokens

    def read(self, column: int) -> Ints:
        return self._last_tokens()[:, column]

    def close(self) -> None:
        """There is no stream to end."""
