"""A history of pool operations: replaying it, and cutting out what its failure does not need."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from testbed.checks.pool_referee import Referee
from testbed.core.errors import InvariantError
from testbed.core.pool import PRUNE, Pool

Step = tuple[Any, ...]  # a method of the referee, then its arguments


@dataclass(frozen=True)
class Example:
    """Operations on a new pool, and what the last of them showed."""

    num_blocks: int
    block_size: int
    operations: tuple[str, ...]
    message: str
    invariant: str  # or the name of the exception that the pool raised

    def __str__(self) -> str:
        made = f"pool = Pool({self.num_blocks}, {self.block_size})"
        return "\n    ".join([self.message, made, *self.operations])


class History:
    """Plays steps until one fails. If `strict`, leaving the default policy is a failure."""

    def __init__(
        self, pool_class: Callable[[int, int], Pool], num_blocks: int, block_size: int, strict: bool
    ) -> None:
        self._pool_class, self._strict = pool_class, strict
        self.referee = Referee(pool_class(num_blocks, block_size), num_blocks, block_size)
        self.steps: list[Step] = []
        self.failure: Example | None = None

    def play(self, step: Step) -> Any:
        self.steps.append(step)
        referee = self.referee
        try:
            result = getattr(referee, step[0])(*step[1:])
            if not (self._strict and referee.departure):
                return result
            message, invariant = referee.departure, "default_policy"
        except InvariantError as error:
            message, invariant = str(error), error.invariant
        except Exception as error:
            message, invariant = f"it raised {type(error).__name__}: {error}", type(error).__name__
        sizes = referee.num_blocks, referee.block_size
        self.failure = Example(*sizes, tuple(referee.log), message, invariant)
        return None

    def smallest(self) -> Example | None:
        """The same failure, from steps of which none can be left out.

        For a history that did not fail, it is the departure from the default policy, if any.
        """
        best = self._replay(self.steps)
        while best.failure is not None:
            for steps in _shorter(best.steps):
                tried = best._replay(steps)
                if tried.failure and tried.failure.invariant == best.failure.invariant:
                    best = tried
                    break
            else:
                break
        return best.failure or self.failure  # a pool with hidden state may not fail again

    def _replay(self, steps: list[Step]) -> History:
        sizes = self.referee.num_blocks, self.referee.block_size
        again = History(self._pool_class, *sizes, strict=self._strict or self.failure is None)
        for step in steps:
            if again.failure is None and _is_valid(again.referee, *step):
                again.play(step)
        return again


def _shorter(steps: list[Step]) -> Iterator[list[Step]]:
    """Without a run of steps, or without one row of a batch."""
    for width in (3, 2, 1):
        for at in range(len(steps) - width + 1):
            yield steps[:at] + steps[at + width :]
    for at, (name, rows, *_) in enumerate(steps):
        if isinstance(rows, dict) and len(rows) > 1:
            for seq in rows:
                fewer = {other: value for other, value in rows.items() if other != seq}
                yield [*steps[:at], (name, fewer), *steps[at + 1 :]]


def _is_valid(referee: Referee, name: str, first: Any, *rest: Any) -> bool:
    """Whether a step still makes sense, now that earlier ones are gone."""
    seqs = referee.seqs
    match name:
        case "misuse":
            return not _is_valid(referee, first, *rest)
        case "match":
            return first not in seqs
        case "insert":
            return all(s in seqs and len(row) <= seqs[s].unwritten for s, row in first.items())
        case "reparent":
            needed = [seq if parent == PRUNE else parent for seq, parent in first.items()]
            return all(seq in seqs and not seqs[seq].unwritten for seq in needed)
        case "release":
            return Counter(first) <= Counter(seqs.keys())
        case "hold":
            return all(referee.state.refcounts[block] for block in first)
        case "release_blocks":
            return Counter(first) <= referee.holds
    return True
