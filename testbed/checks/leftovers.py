"""At idle, no part may still refer to a request, in whatever field it keeps it."""

from collections import deque
from collections.abc import Iterator
from typing import Any

from testbed.core.errors import InvariantError
from testbed.core.probe import Observer
from testbed.core.request import Request
from testbed.engine.job import Job
from testbed.serving.front_end import Call

_SERVING = ("testbed.serving.", "testbed.engine.")


class LeftoverChecks(Observer):
    def __init__(self) -> None:
        self._ids: set[str] = set()

    def on_event(self, kind: str, subject: Any, detail: Any) -> None:
        if kind == "submit":
            self._ids.update(request.id for request in subject)

    def on_idle(self, system: Any) -> None:
        for error in system.front_end.teardown_errors:
            if "injected by the scenario" not in error:
                name, _, cause = error.partition(": ")
                raise InvariantError("no_crash", f"a teardown raised {cause}", name)
        seen, waiting = set(), deque([("system", system)])
        while waiting:
            where, value = waiting.popleft()
            if name := self._request_in(value):
                raise InvariantError("no_state_at_idle", f"{where} still has it", name)
            if id(value) not in seen:
                seen.add(id(value))
                waiting.extend(_contents(where, value))

    def _request_in(self, value: Any) -> str | None:
        if isinstance(value, Job | Request | Call):
            return value.request.id if isinstance(value, Call) else value.id
        if isinstance(value, dict | set):
            return next((key for key in value if isinstance(key, str) and key in self._ids), None)
        return None


def _contents(where: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict):
        value = [*value, *value.values()]
    if isinstance(value, list | tuple | set | deque):
        yield from ((where, item) for item in value if not isinstance(item, int))
    elif any(kind.__module__.startswith(_SERVING) for kind in type(value).__mro__):
        for name, item in getattr(value, "__dict__", {}).items():
            yield f"{type(value).__name__}.{name}", item
