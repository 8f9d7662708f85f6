"""Names the lines of another engine's source that had a part in a failure.

Its adapter's scheduler gives the engine's folder as `source`, and may have `describe_block`.
"""

import sys
import traceback
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from types import FrameType
from typing import Any

from testbed.core.errors import InvariantError
from testbed.core.request import Request

_CALLERS, _CHANGES = 4, 8


def _place(source: Path, file: str, line: int | None, function: str) -> str:
    return f"{Path(file).relative_to(source.parent)}:{line} in {function}"


def crash_lines(error: InvariantError, source: Path | None) -> list[str]:
    """Where an exception was raised, and who called. That place also becomes part of its facts."""
    if error.invariant != "no_crash" or error.__cause__ is None:
        return []
    frames = traceback.extract_tb(error.__cause__.__traceback__)
    theirs = [frame for frame in frames if source and Path(frame.filename).is_relative_to(source)]
    last = (theirs or frames)[-1]
    error.facts |= {
        "exception": type(error.__cause__).__name__,
        "file": Path(last.filename).name,
        "line": last.lineno,
        "function": last.name,
    }
    return [
        f"{_place(source, frame.filename, frame.lineno, frame.name)}: {frame.line}"
        for frame in theirs[-_CALLERS:]
        if source
    ]


class Watchpoint:
    """Notes each line of an engine after which a block's description has changed."""

    def __init__(self, source: Path, describe: Callable[[], str], now: Callable[[], int]) -> None:
        self._source, self._describe, self._now = source, describe, now
        self._folder = f"{source}/"
        self._state = describe()
        self._last: tuple[FrameType, int] | None = None
        self._changes: list[str] = []

    def _trace(self, frame: FrameType, event: str, argument: object) -> Any:
        if not frame.f_code.co_filename.startswith(self._folder):
            return None
        if self._last and (state := self._describe()) != self._state:
            change = f"{self._now() / 1e6:>10g} ms  {self._state} -> {state}"
            self._changes.append(f"{change}, at {', from '.join(self._places(*self._last))}")
            self._state = state
        caller = frame.f_back
        self._last = (
            (caller, caller.f_lineno) if event == "return" and caller else (frame, frame.f_lineno)
        )
        return self._trace

    def _places(self, frame: FrameType, line: int) -> list[str]:
        stack = [(frame, line), *(traceback.walk_stack(frame.f_back) if frame.f_back else ())]
        return [
            f"{Path(each.f_code.co_filename).name}:{at} {each.f_code.co_name}"
            for each, at in stack
            if each.f_code.co_filename.startswith(self._folder)
        ][:_CALLERS]

    def run(self, action: Callable[[], object]) -> list[str]:
        """Repeat a run that fails, and tell of the last changes."""
        previous = sys.gettrace()
        sys.settrace(self._trace)
        try:
            with suppress(InvariantError):
                action()
        finally:
            sys.settrace(previous)
        return self._changes[-_CHANGES:]


def block_lines(block: int, system: Any, requests: Iterable[Request]) -> list[str]:
    """Which lines changed a block, found by running a fresh system under a tracer."""
    schedulers = [engine.scheduler for engine in system.engines]
    if not hasattr(schedulers[0], "describe_block"):
        return []
    having = [each for each in schedulers if block < sum(each.usage())]

    def describe() -> str:
        return " | ".join(scheduler.describe_block(block) for scheduler in having)

    source = schedulers[0].source
    changes = Watchpoint(source, describe, lambda: system.clock.now).run(
        lambda: system.run(requests)
    )
    return [f"what changed block {block}, in {source}:", *changes] if changes else []
