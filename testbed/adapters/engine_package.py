"""Imports another engine and our adapter to it, or says why that cannot be done."""

from importlib import import_module
from typing import NamedTuple

from testbed.core.errors import InputError


class EnginePackage(NamedTuple):
    name: str  # of its package, and of our adapter's
    title: str
    release: str  # the one whose internals we know

    def load(self) -> str:
        """Returns its version. A development build is tried whatever its number, a mere guess."""
        name, title, release = self
        install = (
            f"pip install '{name}=={release}.*', or without a GPU run `make demo ENGINE={name}` "
            "in a checkout of decode-testbed"
        )
        try:
            found = str(getattr(import_module(name), "__version__", "without a version"))
        except ImportError as error:
            raise InputError(f"the {name} engine needs {title} ({error}): {install}") from error
        unknown = f"we know the internals of {title} {release}, and Python imports {title} {found}"
        if not found.startswith(f"{release}.") and "dev" not in found:
            raise InputError(f"{unknown}: {install}")
        try:
            import_module(f"testbed.adapters.{name}.scheduler")
        except (ImportError, AttributeError) as error:
            raise InputError(f"{unknown}, which fails to load here ({error}): {install}") from error
        return found
