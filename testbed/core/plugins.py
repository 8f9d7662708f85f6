"""Finds the object that a user names as `MODULE:NAME`."""

import importlib
import os
import sys
from functools import reduce
from typing import Any

from testbed.core.errors import InputError


def load_plugin(spec: str) -> Any:
    """Import it, which runs the module's code. The module may be in the working directory."""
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
