"""Lets `import testbed` reach a name such as `testbed.pool.PlainPool`, at no cost until then."""

import importlib.util
from types import ModuleType


def submodule(package: str, name: str) -> ModuleType:
    """For a package's `__getattr__`."""
    if name.isidentifier() and name[0] != "_" and importlib.util.find_spec(f"{package}.{name}"):
        return importlib.import_module(f"{package}.{name}")
    raise AttributeError(f"module {package!r} has no attribute {name!r}")
