"""Simulated time, in whole nanoseconds.

Things that fall on one instant happen in this order: steps end, then events by phase and in the
order in which they were set, then steps start. Replicas go by their number.
"""

from collections.abc import Callable
from heapq import heappop, heappush
from typing import Any

from testbed.core.errors import InputError

STEP_END, EARLY, ARRIVAL, EVENT, STEP_START, FENCE = range(6)
NEVER = 2**63 - 1
_LAST_NS = NEVER - 2**55  # with room for a delay on the way to the client

Entry = tuple[int, int, int, Callable[[Any], None], Any]


def require_in_range(time: int, since: int = 0) -> int:
    """A time that comes before `since` has wrapped round in compiled code."""
    if not since <= time <= _LAST_NS:
        raise InputError(
            f"the run would last over {_LAST_NS / 31.5576e15:.0f} simulated years, where the clock "
            "ends: shorten its steps, timeouts or delays, or ask for fewer tokens or retries"
        )
    return time


class Clock:
    """Keeps the replicas' own wake-ups apart from events, since only events cut a span short."""

    def __init__(self) -> None:
        self.now = 0
        self._events: list[Entry] = []
        self._wakes: list[Entry] = []
        self._set = 0

    def at(self, time: int, action: Callable[[Any], None], what: Any, phase: int = EVENT) -> None:
        """Call `action(what)` at `time`."""
        self._set += 1
        heappush(self._events, (require_in_range(time), phase, self._set, action, what))

    def wake(
        self, time: int, phase: int, replica: int, action: Callable[[int], None], is_event: bool
    ) -> None:
        """Call `action(time)` at `time`. It is an event if it can affect other replicas."""
        heappush(self._events if is_event else self._wakes, (time, phase, replica, action, time))

    def fence(self, time: int) -> None:
        """A wake-up that was set for `time` has come to affect other replicas."""
        self.at(time, lambda _: None, None, FENCE)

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
