"""The fuzzer as an assertion, for an engine's own test suite."""

import os
from pathlib import Path

from testbed.scenario.overrides import Overrides
from testbed.scenario.read import Source
from testbed.tools.fuzz.base import Base
from testbed.tools.fuzz.campaign import Mode, try_seeds

__all__ = ["fuzz"]


def fuzz(
    base: Source | None = None,
    *,
    engine: str | None = None,
    seeds: int = 500,
    first_seed: int = 0,
    overrides: Overrides | None = None,
    strict: bool = False,
    out: str | os.PathLike[str] | None = None,
    allow_plugins: bool = False,
) -> dict[str, int]:
    """Run `testbed fuzz` in this process, so that a debugger and coverage see the engine.

    A failure raises `AssertionError` with its story and its shrunk scenario, which is also saved
    in the folder `out`. Otherwise this returns how many seeds reached each rare state.
    """
    __tracebackhide__ = True  # pytest then shows the caller's line
    if seeds < 1:
        raise ValueError(f"seeds should be 1 or more, not {seeds}")
    held = Base.read(base, overrides, allow_plugins, engine)
    report = try_seeds(range(first_seed, first_seed + seeds), held, mode=Mode(strict))
    report.require_some_accepted(seeds)
    if finding := report.finding:
        try:
            raise AssertionError(f"{finding.message}\n\n{finding.as_yaml()}")
        finally:  # if this fails too, the traceback has both
            if out is not None:
                finding.save(Path(out))
    return {name: report.reached[name] for name in report.states}
