"""Simulated time, in whole nanoseconds.

Things that fall on one instant happen in this order: steps end, then events by phase and in the
order in which they were set, then steps start. Replicas go by their number.
"""

from collections.abc import Callable
from heapq import heappop, heappush
from typing import Any

STEP_END, EARLY, ARRIVAL, EVENT, STEP_START = range(5)
NEVER = 2**63 - 1

Entry = tuple[int, int, int, Callable[[Any], None], Any]


class Clock:
    """Keeps the replicas' own wake-ups apart from events, since only events cut a span short."""

    def __init__(self, coupled: bool = False) -> None:
        self.now = 0
        self._events: list[Entry] = []
        # Where a step of one replica can affect another, its wake-ups are events too.
        self._wakes: list[Entry] = self._events if coupled else []
        self._set = 0

    def at(self, time: int, action: Callable[[Any], None], what: Any, phase: int = EVENT) -> None:
        """Call `action(what)` at `time`."""
        self._set += 1
        heappush(self._events, (time, phase, self._set, action, what))

    def wake(self, time: int, phase: int, replica: int, action: Callable[[Any], None]) -> None:
        """Call `action(time)` at `time`. A replica has one wake-up at most."""
        heappush(self._wakes, (time, phase, replica, action, time))

    def horizon(self) -> int:
        """Until when nothing from outside will touch a replica."""
        return self._events[0][0] if self._events else NEVER

    def run(self) -> None:
        """Go on until nothing is left to happen."""
        events, wakes = self._events, self._wakes
        while events or wakes:
            first = wakes if not events or (wakes and wakes[0] < events[0]) else events
            self.now, _, _, action, what = heappop(first)
            action(what)
