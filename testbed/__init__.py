"""A testbed for the decode loop of LLM servers."""

import importlib
import sys
from typing import Any

from testbed.core.lazy import submodule
from testbed.core.moved import MovedModules

__version__ = "0.1.0"

# Loaded on first use, so that a command pays only for what it runs.
_HOMES = {
    "BackendError": "testbed.core.errors",
    "BlockPool": "testbed.pool",
    "InputError": "testbed.core.errors",
    "InvariantError": "testbed.core.errors",
    "OutOfBlocks": "testbed.core.pool",
    "Sampler": "testbed.sampling",
    "compare_benchmarks": "testbed.results.benchmarks",
    "load": "testbed.api",
    "load_benchmarks": "testbed.results.benchmarks",
    "probs": "testbed.sampling",
    "report": "testbed.reports.page",
    "run": "testbed.api",
    "sample": "testbed.sampling",
    "sweep": "testbed.api",
    "to_perfetto": "testbed.reports.perfetto",
    "verify": "testbed.sampling",
}
__all__ = list(_HOMES)
sys.meta_path.append(MovedModules())


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        return submodule(__name__, name)
    globals()[name] = value = getattr(importlib.import_module(_HOMES[name]), name)
    return value


def __dir__() -> list[str]:
    return __all__
