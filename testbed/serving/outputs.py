"""From a step's tokens to the watched jobs' transcripts and stops."""

from collections.abc import Callable, Iterable, Iterator

import numpy as np

from testbed.core.errors import FATAL
from testbed.core.plan import Ints, Lane, Model
from testbed.core.probe import Probe
from testbed.core.step import ModelRunner
from testbed.serving.detokenizer import Detokenizer
from testbed.serving.dispatch import Dispatcher, DispatchError
from testbed.serving.job import Ending, Job
from testbed.serving.stops import Stops

CONTAINERS: dict[str, Callable[..., Iterable[int]]] = {
    "list": list,
    "tuple": tuple,
    "array": np.array,
}


class Outputs:
    def __init__(
        self, model: Model, dispatcher: Dispatcher, probe: Probe, stops_type: type[Stops] = Stops
    ) -> None:
        self.model, self.dispatcher, self.probe = model, dispatcher, probe
        self.stops_type = stops_type

    def new_stops(self, job: Job) -> Stops:
        options, sampling = job.settings.options, job.settings.sampling
        container = CONTAINERS[options.stop_container]
        skipped = self.model.special_tokens if options.skip_special_tokens else ()
        detokenizer = Detokenizer(self.model.decode, job.request.prompt, skipped)
        return self.stops_type(
            container(sampling.end_tokens),
            [container(sequence) for sequence in options.stop_sequences],
            options.stop,
            sampling.min_tokens,
            detokenizer if job.settings.text else None,
        )

    def dispatch(
        self, jobs: dict[int, Job], tokens: Ints, runner: ModelRunner | None
    ) -> dict[Job, Ending]:
        """Hand each column of one step to its job, and return the jobs whose tasks raised.

        With a `runner`, workers read the step that it executed last, through its lanes.
        """

        def task(lane: Lane | None, column: int) -> Iterator[None]:
            return self.take(jobs[column], lane, column, tokens)

        try:
            self.dispatcher.run(task, list(jobs), runner)
        except DispatchError as error:
            if fatal := [each for each in error.failures.values() if isinstance(each, FATAL)]:
                raise fatal[0] from None
            for _ in error.failures:
                self.probe.count("dispatch_error")
            return {
                jobs[column]: ("error", f"its output task raised {failure!r}")
                for column, failure in sorted(error.failures.items())
            }
        return {}

    def take(self, job: Job, lane: Lane | None, column: int, tokens: Ints) -> Iterator[None]:
        """A worker's task. It touches nothing but its own job."""
        transcript = job.transcript
        assert transcript is not None
        if "raise_in_worker" in job.faults:
            raise RuntimeError("injected by the scenario")
        for token in self.read(lane, column, tokens):
            if token < 0 or transcript.stop:
                break
            yield
            transcript.tokens.append(token)
            yield
            transcript.stop = transcript.stops.push(transcript.tokens)

    def read(self, lane: Lane | None, column: int, tokens: Ints) -> list[int]:
        return (lane.read(column) if lane else tokens[:, column]).tolist()
