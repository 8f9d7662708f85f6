"""At idle, no part may still refer to a request, in whatever field it keeps it."""

from collections import deque
from collections.abc import Iterator
from functools import cache
from typing import Any

from testbed.core.errors import InvariantError
from testbed.core.request import Request

_OURS = ("testbed.serving.", "testbed.sim.", "testbed.scheduler.", "testbed.kv.")


def check_leftovers(system: Any, ids: set[str]) -> None:
    for error in system.front_end.teardown_errors:
        if "injected by the scenario" not in error:
            name, _, cause = error.partition(": ")
            raise InvariantError("no_crash", f"a teardown raised {cause}", name)
    seen, waiting = set(), deque([("system", system)])
    while waiting:
        where, value = waiting.popleft()
        if name := _request_in(value, ids):
            raise InvariantError("no_state_at_idle", f"{where} still has it", name)
        if id(value) not in seen:
            seen.add(id(value))
            waiting.extend(_contents(where, value))


def _request_in(value: Any, ids: set[str]) -> str | None:
    if isinstance(value, dict | set):
        return next((key for key in value if isinstance(key, str) and key in ids), None)
    request = getattr(value, "request", value)
    request = getattr(request, "source", request)
    return request.id if isinstance(request, Request) else None


@cache
def _is_ours(kind: type) -> bool:
    return any(base.__module__.startswith(_OURS) for base in kind.__mro__)


def _contents(where: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict):
        value = [*value, *value.values()]
    if isinstance(value, list | tuple | set | deque):
        yield from ((where, item) for item in value if not isinstance(item, int))
    elif _is_ours(value.__class__):
        for name, item in getattr(value, "__dict__", {}).items():
            yield f"{type(value).__name__}.{name}", item
