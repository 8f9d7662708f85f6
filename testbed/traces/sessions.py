"""The sessions of a trace: AIPerf's `session_id` and `delay`, or Bailian's `parent_chat_id`."""

import numpy as np

from testbed.scenario import limits
from testbed.scenario.fields import to_ns
from testbed.scenario.workload_schema import Trace
from testbed.traces.columns import Integers, NumberColumn
from testbed.traces.rows import Turn
from testbed.traces.spelling import is_null
from testbed.traces.tables import Batch


class SessionColumns:
    """Reads them batch after batch. Rows are numbered through the whole file."""

    def __init__(self, spec: Trace) -> None:
        self._spec, self._delay_column = spec, NumberColumn("delay", spec.decimal)
        self._names: dict[int, str] = {}
        self._parents: dict[int, str] = {}
        self._delays: dict[int, int] = {}
        self._last_timed: dict[str, int] = {}
        self.untimed: dict[int, int] = {}  # for a turn without a time, the last one that has one
        self.undelayed = 0  # turns that have neither a time nor a delay

    def add(self, batch: Batch, first_row: int) -> Batch:
        """Returns the rows whose time is to be read."""
        names = _labels(batch, "session") or _labels(batch, "chat")
        self._names |= {first_row + row: name for row, name in names.items()}
        self._parents |= {first_row + row: name for row, name in _labels(batch, "parent").items()}
        if not names:
            return batch
        timed = _labels(batch, "time")
        for row, name in names.items():
            if row in timed:
                self._last_timed[name] = first_row + row
            elif name in self._last_timed:
                self.untimed[first_row + row] = self._last_timed[name]
        self._read_delays(batch, first_row)
        rows = range(len(batch.numbers))
        return batch.only([row for row in rows if first_row + row not in self.untimed])

    def _read_delays(self, batch: Batch, first_row: int) -> None:
        """Only if a turn may wait, since a log's `delay` can be something else."""
        may_wait = self._spec.paced or self._spec.sessions == "wait" or self.untimed
        if may_wait and (delayed := list(_labels(batch, "delay"))):
            cells = batch.only(delayed)
            for at, delay in enumerate(self._delay_column.times_ns(cells, "ms")):
                if not 0 <= delay <= limits.TIME_MS * 10**6:
                    cells.fail(at, "delay", f"should be from 0 to {limits.TIME_MS:,} ms")
                self._delays[first_row + delayed[at]] = round(delay)

    def spread(self, times: Integers) -> Integers:
        """A time for every row, from those of the rows that have one."""
        if not self.untimed:
            return times
        spread = np.zeros(len(times) + len(self.untimed), np.int64)
        spread[np.delete(np.arange(len(spread)), list(self.untimed))] = times
        spread[list(self.untimed)] = spread[list(self.untimed.values())]
        return spread

    def turns(self, kept: Integers) -> dict[int, Turn]:
        """By place in `kept`, which holds the replayed rows in order."""
        spec, turns = self._spec, dict[int, Turn]()
        latest: dict[str, int] = {}
        for at, row in enumerate(kept.tolist() if self._names else ()):
            if (name := self._names.get(row)) is None:
                continue
            before = latest.get(self._parents.get(row, name), -1)
            latest[name] = at
            if before < 0:
                turns[at] = Turn(name, 0, -1, None)
                continue
            earlier, delay_ns = turns[before], None
            untimed = spec.paced or row in self.untimed or earlier.delay_ns is not None
            if untimed or spec.sessions == "wait":
                delay_ns = round(self._delays.get(row, to_ns(spec.think_ms)) / spec.speed)
                self.undelayed += row in self.untimed and row not in self._delays
            turns[at] = Turn(earlier.session, earlier.number + 1, before, delay_ns)
        return turns


def _labels(batch: Batch, role: str) -> dict[int, str]:
    """The cells that hold something. A column with gaps has often had 7 turned into 7.0."""
    cells = enumerate(batch.columns.get(role, ()))
    return {row: str(cell).strip().removesuffix(".0") for row, cell in cells if not is_null(cell)}
