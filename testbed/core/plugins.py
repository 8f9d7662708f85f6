"""Finds the object that a user names as `MODULE:NAME`."""

import importlib
import os
import sys
from collections.abc import Callable, Mapping
from functools import partial, reduce
from typing import Any

from testbed.core.errors import InputError

PASSED: dict[str, type] = {}  # classes that Python code has put in a scenario, by their names


def name_for(kind: type) -> str:
    """The `MODULE:NAME` of a class in this process, even if no import would find it."""
    name = base = f"{kind.__module__}:{kind.__qualname__}".replace(".<locals>", "")
    while PASSED.setdefault(name, kind) is not kind:  # such as a notebook's cell that ran again
        name = f"{base}_{len(PASSED)}"
    return name


def policy_factory(
    name: str, args: Mapping[str, Any], built_in: Mapping[str, type], *methods: str
) -> Callable[[], Any]:
    """What builds a policy of ours or a user's, whose class has one of the methods."""
    found = built_in.get(name) or load_plugin(name)
    if not isinstance(found, type) or not any(callable(getattr(found, m, None)) for m in methods):
        raise InputError(f"{name} should be a class with a method `{'` or `'.join(methods)}`")
    try:
        found(**args)
    except Exception as error:
        how = f"with the arguments {', '.join(args)}" if args else "without arguments"
        raise InputError(f"{name} cannot be built {how}: {error!r}") from error
    return partial(found, **args)


def load_plugin(spec: str) -> Any:
    """Import it, which runs the module's code. The module may be in the working directory."""
    if spec in PASSED:
        return PASSED[spec]
    module_name, _, name = spec.partition(":")
    if not module_name or not name:
        raise InputError(f"{spec!r} should be MODULE:NAME")
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    importlib.invalidate_caches()
    try:
        module = importlib.import_module(module_name)
    except Exception as error:
        raise InputError(f"{spec}: cannot import {module_name}: {error!r}") from error
    try:
        return reduce(getattr, name.split("."), module)
    except AttributeError:
        raise InputError(f"{spec}: {module_name} has no {name}") from None
