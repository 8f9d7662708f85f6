"""What the fuzzer knows of each engine."""

from functools import cache
from importlib import import_module

from testbed.core.fuzzing import FuzzProfile
from testbed.core.probe import COUNTERS

BUILTIN = FuzzProfile(lacks=frozenset({"event.reset_cache"}), counters=COUNTERS)


@cache
def profile_of(engine: str) -> FuzzProfile:
    if engine == "builtin":
        return BUILTIN
    profile: FuzzProfile = import_module(f"testbed.adapters.{engine}.fuzzing").PROFILE
    return profile
