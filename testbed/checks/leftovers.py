"""At idle, no part may still refer to a request, in whatever field it keeps it."""

from collections import deque
from functools import cache
from types import FunctionType, MethodType, NoneType
from typing import Any

import numpy as np

from testbed.core.errors import InvariantError
from testbed.core.request import Request

_OURS = ("testbed.serving.", "testbed.sim.", "testbed.scheduler.", "testbed.kv.")
_CONTAINERS = (dict, list, tuple, set, deque)
_PLAIN = frozenset({int, float, bool, str, NoneType, FunctionType, MethodType, np.ndarray})


def check_leftovers(system: Any, ids: set[str]) -> None:
    for error in system.front_end.teardown_errors:
        if "injected by the scenario" not in error:
            name, _, cause = error.partition(": ")
            raise InvariantError("no_crash", f"a teardown raised {cause}", name)
    seen, waiting = set(), deque([(system, "system", system)])
    while waiting:
        owner, field, value = waiting.popleft()
        if id(value) in seen:
            continue
        seen.add(id(value))
        if name := _request_in(value, ids):
            detail = f"{type(owner).__name__}.{field} still has it"
            raise InvariantError("no_state_at_idle", detail, name)
        if isinstance(value, _CONTAINERS):
            items = [*value, *value.values()] if isinstance(value, dict) else value
            waiting += [(owner, field, item) for item in items if type(item) not in _PLAIN]
        elif _is_ours(value.__class__):
            fields = getattr(value, "__dict__", {}).items()
            waiting += [(value, key, item) for key, item in fields if type(item) not in _PLAIN]


def _request_in(value: Any, ids: set[str]) -> str | None:
    if isinstance(value, dict | set):
        return min(ids.intersection(value), default=None)
    request = getattr(value, "request", value)
    request = getattr(request, "source", request)
    return request.id if isinstance(request, Request) else None


@cache
def _is_ours(kind: type) -> bool:
    return any(base.__module__.startswith(_OURS) for base in kind.__mro__)
