"""Wrong parts on a token's way from the batch to the client."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from testbed.core.plan import Lane, Output
from testbed.core.probe import Probe
from testbed.engine.engine import Engine
from testbed.engine.job import Ending, Job
from testbed.runners.staging import StagedBatch
from testbed.serving.dispatch import Dispatcher, Failures
from testbed.serving.outputs import Outputs
from testbed.serving.results import Results
from testbed.serving.stops import Stops
from testbed.serving.streamer import Streamer


class RaisesAtFirstFailure(Dispatcher):
    def drain(self, workers: list[Iterator[None]], failures: Failures) -> None:
        while workers and not failures:
            self.step_one(workers)


class PrefillPathSkipsStreamer(Results):
    """A sequence that ends with its prefill is reported past the streamer."""

    def report(self, job: Job, ending: Ending) -> None:
        finished = ending[0] in ("length", "stop")
        if finished and job.transcript and len(job.transcript.tokens) <= 1:
            self.streamer = Streamer(self.clock, Probe(), None, delay_ns=self.streamer.delay_ns)
        try:
            super().report(job, ending)
        finally:
            self.streamer = self.outputs.streamer


class TupleIsOneId(Stops):
    def as_list(self, tokens: Any) -> list[int]:
        return super().as_list(tokens) if isinstance(tokens, list | np.ndarray) else [tokens]


class ReadsLastColumn(Outputs):
    """Takes each new token from the matrix of all tokens, where the longest row has its own."""

    def dispatch(self, engine: Engine, jobs: dict[int, Job], output: Output) -> dict[int, Ending]:
        tokens, lengths = engine.sequences.tokens, engine.sequences.length
        last = max(lengths[job.slot] for job in jobs.values()) - 1
        self._new = {column: int(tokens[job.slot, last]) for column, job in jobs.items()}
        return super().dispatch(engine, jobs, output)

    def read(self, lane: Lane | None, column: int, output: Output) -> int:
        return self._new[column]


class KeepsOldRows(StagedBatch):
    def clear(self, start: int, stop: int) -> None:
        """Counts on the buffer's first fill for its padding."""
