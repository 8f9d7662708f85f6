"""A replica's step records on their way to the recorder."""

import numpy as np

from testbed.core.records import STEP_COLUMNS, Recorder

LONGEST_SPAN = 1024
_BATCH = 4096
_USED = STEP_COLUMNS.index("used_blocks")


class StepLog:
    def __init__(self, replica: int, recorder: Recorder) -> None:
        self.replica, self.recorder = replica, recorder
        self.rows = np.empty((_BATCH + LONGEST_SPAN, len(STEP_COLUMNS)), np.int64)
        self.filled = 0
        self.steps = 0
        self.peak_blocks = 0

    def advance(self, steps: int) -> None:
        """The next `steps` rows have been written."""
        self.steps += steps
        self.filled += steps
        if self.filled >= _BATCH:
            self.flush()

    def flush(self) -> None:
        if self.filled:
            rows = self.rows[: self.filled]
            self.peak_blocks = max(self.peak_blocks, int(rows[:, _USED].max()))
            self.recorder.add_steps(self.replica, rows)
            self.filled = 0
