"""A replica's step records on their way to the recorder."""

import zlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kernels_numba.cpu.jit import jit
from testbed.core.records import STEP_COLUMNS, Recorder
from testbed.core.scheduler import LONGEST_SPAN
from testbed.core.step import ModelOutput, StepPlan

_BATCH = 4096
_TOKENS, _USED = map(STEP_COLUMNS.index, ("batch_tokens", "used_blocks"))


class StepLog:
    def __init__(self, replica: int, recorder: Recorder) -> None:
        self.replica, self.recorder = replica, recorder
        self.preemptions = 0  # since the last step
        self.peak_blocks = 0
        self._rows = np.empty((_BATCH + LONGEST_SPAN, len(STEP_COLUMNS)), np.int64)
        self._filled = self._flushed = 0

    @property
    def steps(self) -> int:
        return self._flushed + self._filled

    def add(
        self, start_ns: int, ends: NDArray[np.int64], plan: StepPlan, output: ModelOutput
    ) -> None:
        beams, beam_hash = _beam_facts(plan, output) if plan.beams else (0, 0)
        self._filled = filled = _write_rows(
            self._rows, self._filled, start_ns, plan.running, plan.waiting,
            plan.shared_blocks, self.preemptions, beams, beam_hash,
            plan.handles, plan.counts, output.tokens, ends, plan.usage,
        )  # fmt: skip
        if output.missing_drafts is not None:
            _subtract_missing(self._rows, filled - len(ends), output.missing_drafts)
        self.preemptions = 0
        if filled >= _BATCH:
            self.flush()

    def flush(self) -> None:
        if self._filled:
            rows = self._rows[: self._filled]
            self.peak_blocks = max(self.peak_blocks, int(rows[:, _USED].max()))
            self.recorder.add_steps(self.replica, rows)
            self._flushed, self._filled = self.steps, 0


def _beam_facts(plan: StepPlan, output: ModelOutput) -> tuple[int, int]:
    """How many beams took a step, and a hash of what they found."""
    parts = (part.tobytes() for group in output.candidates for part in group)
    return sum(len(group.slots) for group in plan.beams), zlib.crc32(b"".join(parts))


@jit(_nrt=False, nogil=False)
def _subtract_missing(log: Any, at: int, missing_drafts: Any) -> None:
    for step in range(len(missing_drafts)):
        log[at + step, _TOKENS] -= missing_drafts[step].sum()


@jit(_nrt=False, nogil=False)
def _write_rows(
    log: Any,
    at: int,
    start_ns: int,
    running: int,
    waiting: int,
    shared: int,
    preemptions: int,
    beams: int,
    beam_hash: int,
    handles: Any,
    counts: Any,
    tokens: Any,
    ends: Any,
    usage: Any,
) -> int:
    """A row of `STEP_COLUMNS` for each step. Returns where the next goes."""
    batch_tokens, steps, lines = 0, len(ends), len(tokens) // len(ends)
    for count in counts:
        batch_tokens += count
    for step in range(steps):
        sampled, mixed = beams, np.uint64(beam_hash)
        for line in range(step * lines, (step + 1) * lines):
            for column in range(len(handles)):
                token = tokens[line, column]
                if token >= 0:
                    sampled += 1
                    h = np.uint64(handles[column] << 32 | token)
                    h = (h ^ (h >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
                    mixed += (h ^ (h >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
        row = log[at + step]
        row[0], row[1], row[2] = start_ns, ends[step], batch_tokens
        row[3], row[4] = running, waiting
        row[5], row[6], row[7], row[8] = usage[step, 0], usage[step, 1], usage[step, 2], shared
        row[9], row[10], row[11] = preemptions, sampled, np.int64(mixed >> np.uint64(1))
        start_ns, batch_tokens, preemptions = ends[step], len(counts) * lines, 0
    return at + steps
