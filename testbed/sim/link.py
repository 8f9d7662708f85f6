"""A link that KV crosses: a fixed latency, and a bandwidth that its transfers share."""

from collections.abc import Callable
from heapq import heappop, heappush
from itertools import count

from testbed.core.outputs import Transfer
from testbed.sim.clock import Clock

Done = Callable[[Transfer], None]


class Link:
    def __init__(
        self,
        clock: Clock,
        latency_ns: int,
        ns_per_token: float,
        failure_rate: float,
        shared: bool = True,
    ) -> None:
        self.clock, self.latency_ns, self.ns_per_token = clock, latency_ns, ns_per_token
        self.failure_rate, self.shared = failure_rate, shared
        # All transfers under way progress alike. `_served` is how much of the link's time one that
        # had always been there would have had by `_since`, and each ends at a value of it.
        self._served, self._since = 0.0, 0
        self._active: list[tuple[float, int, Transfer, Done]] = []
        self._numbers = count()
        self._timer = -1  # only the latest counts

    def send(self, transfer: Transfer, done: Done) -> None:
        tokens = transfer.end - transfer.start if transfer.tokens is None else transfer.tokens
        work_ns = round(self.ns_per_token * tokens)
        ready_ns = self.clock.now + self.latency_ns
        if self.shared and work_ns:
            self.clock.at(ready_ns, self._join, (work_ns, transfer, done))
        else:
            self.clock.at(ready_ns + work_ns, done, transfer)

    def _join(self, entry: tuple[int, Transfer, Done]) -> None:
        work_ns, transfer, done = entry
        self._catch_up()
        heappush(self._active, (self._served + work_ns, next(self._numbers), transfer, done))
        self._set_timer()

    def _catch_up(self) -> None:
        elapsed, self._since = self.clock.now - self._since, self.clock.now
        self._served = self._served + elapsed / len(self._active) if self._active else 0.0

    def _set_timer(self) -> None:
        self._timer = next(self._numbers)
        left_ns = max(self._active[0][0] - self._served, 0) * len(self._active)
        self.clock.at(self.clock.now + round(left_ns), self._end_first, self._timer)

    def _end_first(self, timer: int) -> None:
        if timer == self._timer:
            self._catch_up()
            _, _, transfer, done = heappop(self._active)
            if self._active:
                self._set_timer()
            done(transfer)
