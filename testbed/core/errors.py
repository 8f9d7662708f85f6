"""The errors that the command line turns into exit statuses."""

from collections.abc import Sequence
from typing import Any


class InputError(ValueError):
    """Bad input from the user: exit status 2. The message names the place and the cause."""


class BackendError(RuntimeError):
    """A back end cannot run here: exit status 2. The message says what to install."""


def missing_extra(extra: str, needed_by: str, cause: object = None) -> BackendError:
    return BackendError(
        f"{needed_by} needs the {extra} extra{f' ({cause})' if cause else ''}: "
        f"run pip install '.[{extra}]' in a checkout of decode-testbed"
    )


class InvariantError(Exception):
    """A rule that a sound system never breaks was broken. Exit status 1."""

    def __init__(
        self,
        invariant: str,
        detail: str,
        request: str | None = None,
        block: int | None = None,
        **facts: Any,
    ) -> None:
        super().__init__(invariant, detail, request, block)
        self.invariant = invariant
        self.detail = detail
        self.request = request
        self.block = block
        self.facts = facts  # the evidence as data, by which a known finding is recognised
        # Filled in by the system as the error leaves the run.
        self.step: int | None = None
        self.time_ns: int | None = None
        self.story: list[str] = []
        self.events: Sequence[Any] = ()  # what led up to it, under `checks: full`

    def __str__(self) -> str:
        time = None if self.time_ns is None else f"{self.time_ns / 1e6:g} ms"
        facts = {"step": self.step, "at": time, "request": self.request, "block": self.block}
        where = ", ".join(f"{name} {value}" for name, value in facts.items() if value is not None)
        head = f"invariant {self.invariant} broke" + (f" ({where})" if where else "")
        lines = [f"{head}: {self.detail}", *self.story]  # in which an id may hold a newline
        return "\n  ".join(line.replace("\n", "\\n") for line in lines)


# What must stop a run, even where other errors cost only one request.
FATAL = (InvariantError, InputError, BackendError, OSError, MemoryError)
