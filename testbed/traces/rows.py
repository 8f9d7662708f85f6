"""What a trace comes to, whatever its format."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from testbed.traces.columns import Integers


class Turn(NamedTuple):
    """A row's place in its session."""

    session: str
    number: int  # from 0
    before: int  # the row of the turn before it; -1 for the first
    delay_ns: int | None  # after the end of that turn; None if it does not wait for that


@dataclass
class TraceRows:
    """The requests to replay, in order of arrival."""

    arrival_ns: Integers  # all 0 under `rate` or `concurrency`
    prompt_len: Integers
    output_len: Integers
    hash_start: Integers  # where each row's ids begin in `hash_ids`
    hash_count: Integers  # negative for a row without them
    hash_ids: Integers
    hash_block_size: int  # 0 if the ids are the prompt's own tokens
    report: dict[str, Any]  # accounts for every row of the file
    turns: dict[int, Turn] = field(default_factory=dict)  # by row, in rising order
    only_new_tokens: bool = False  # a later turn's prompt leaves out the turns before
    notes: list[str] = field(default_factory=list)

    @cached_property
    def waits(self) -> bool:
        """Whether any turn waits for the one before."""
        return any(turn.delay_ns is not None for turn in self.turns.values())
