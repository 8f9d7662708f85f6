"""Wrong parts on a token's way from the batch to the client."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from testbed.core.outputs import EngineOutputs
from testbed.core.plan import Ints, Lane, Sampling
from testbed.core.step import ModelRunner
from testbed.runners.staging import StagedBatch
from testbed.serving.cluster import Cluster
from testbed.serving.dispatch import Dispatcher, Failures
from testbed.serving.job import Ending, Job
from testbed.serving.outputs import Outputs
from testbed.serving.results import Results
from testbed.serving.settings import SettingsCache
from testbed.serving.transcript import Transcript
from testbed.sim.engine import Engine


class RaisesAtFirstFailure(Dispatcher):
    def drain(self, workers: list[Iterator[None]], failures: Failures) -> None:
        while workers and not failures:
            self.step_one(workers)


class PrefillPathSkipsStreamer(Results):
    """A sequence that ends with its prefill is reported past the streamer."""

    def _close_stream(self, job: Job, sample: int, transcript: Transcript, outcome: str) -> None:
        if outcome not in ("length", "stop") or len(transcript.tokens) > 1:
            super()._close_stream(job, sample, transcript, outcome)


class TupleIsOneId(SettingsCache):
    def _sampling(self, options: Any) -> Sampling:
        if options.stop_container == "tuple":  # it is compared as a whole, and equals no token
            options = options.model_copy(update={"stop_token_ids": []})
        return super()._sampling(options)


class ReadsLastColumn(Outputs):
    """Takes each new token from a padded matrix, in the column of the longest row."""

    def dispatch(
        self, jobs: dict[int, Job], tokens: Ints, runner: ModelRunner | None
    ) -> dict[Job, Ending]:
        self._lengths = {
            column: job.request.prompt_len + len(job.transcript.tokens)
            for column, job in jobs.items()
            if job.transcript
        }
        return super().dispatch(jobs, tokens, runner)

    def read(self, lane: Lane | None, column: int, tokens: Ints) -> list[int]:
        longest = self._lengths[column] == max(self._lengths.values())
        return [token if longest else min(token, 0) for token in super().read(lane, column, tokens)]


class MatchesAgain(Cluster):
    def take(self, engine: Engine, outputs: EngineOutputs, ends_ns: NDArray[np.int64]) -> None:
        super().take(engine, outputs, ends_ns)
        for job in filter(None, map(self.jobs.get, outputs.searched)):
            job.cached = (sum(job.cached) + engine.scheduler.cached_tokens(job.engine_request),)


class KeepsOldRows(StagedBatch):
    def clear(self, start: int, stop: int) -> None:
        """Counts on the buffer's first fill for its padding."""
