"""From a step's tokens to the watched jobs' transcripts, stops and chunks."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from testbed.core.errors import FATAL
from testbed.core.plan import Lane, Model, Output
from testbed.core.probe import Probe
from testbed.engine.engine import Engine
from testbed.engine.job import Ending, Job
from testbed.serving.detokenizer import Detokenizer
from testbed.serving.dispatch import Dispatcher, DispatchError
from testbed.serving.stops import Stops, ThinkingBudget
from testbed.serving.streamer import Streamer
from testbed.serving.transcript import Transcript

CONTAINERS: dict[str, Callable[[Any], Any]] = {"list": list, "tuple": tuple, "array": np.array}


class Outputs:
    def __init__(
        self,
        model: Model,
        dispatcher: Dispatcher,
        streamer: Streamer,
        probe: Probe,
        thinking_tokens: Callable[[], tuple[int | None, list[int]]],
        stops_type: type[Stops] = Stops,
    ) -> None:
        self.model, self.dispatcher, self.streamer, self.probe = model, dispatcher, streamer, probe
        self.thinking_tokens, self.stops_type = thinking_tokens, stops_type

    def watch(self, job: Job) -> None:
        """Give a new job its transcript."""
        job.transcript = transcript = self.new_transcript(job)
        if (budget := job.settings.options.max_thinking_tokens) is not None:
            prompt = job.request.prompt().tolist()
            transcript.thinking = ThinkingBudget(budget, *self.thinking_tokens(), prompt)
            job.forced = transcript.thinking.forced([])

    def new_transcript(self, job: Job) -> Transcript:
        options, sampling = job.settings.options, job.settings.sampling
        container = CONTAINERS[options.stop_container]
        skipped = self.model.special_tokens if options.skip_special_tokens else ()
        detokenizer = Detokenizer(self.model.decode, job.request.prompt, skipped)
        stops = self.stops_type(
            container(sampling.end_tokens),
            [container(sequence) for sequence in options.stop_sequences],
            options.stop,
            sampling.min_tokens,
            detokenizer if job.settings.text else None,
        )
        return Transcript(stops)

    def dispatch(self, engine: Engine, jobs: dict[int, Job], output: Output) -> dict[int, Ending]:
        """Hand each column to its job, and return the columns that end by their tokens."""

        def task(lane: Lane | None, column: int) -> Iterator[None]:
            return self.take(jobs[column], lane, column, output)

        failures = {}
        try:
            self.dispatcher.run(task, list(jobs), engine.runner)
        except DispatchError as error:
            failures = error.failures
            if fatal := [failure for failure in failures.values() if isinstance(failure, FATAL)]:
                raise fatal[0] from None
        endings: dict[int, Ending] = {}
        for column, job in jobs.items():  # back on one thread, in row order
            transcript = job.transcript
            if column in failures:
                self.probe.count("dispatch_error")
                endings[column] = "error", f"its output task raised {failures[column]!r}"
            elif transcript.embedding is not None:
                job.first_token_ns = engine.clock.now
                endings[column] = "stop", "embedding"
            elif transcript.stop:
                self.probe.count(transcript.stop.kind)
                endings[column] = "stop", transcript.stop.reason
            elif len(transcript.tokens) < job.max_tokens:
                if job.forced is not None:
                    self.probe.count("thinking_closed")
                if self.streamer.listened_to and not job.closed:
                    self.streamer.update(job)
        return endings

    def take(self, job: Job, lane: Lane | None, column: int, output: Output) -> Iterator[None]:
        """A worker's task. It touches nothing but its own job."""
        transcript, details = job.transcript, output.details
        if "raise_in_worker" in job.mishaps:
            raise RuntimeError("injected by the scenario")
        if details and job.slot in details.embeddings:
            transcript.embedding = details.embeddings[job.slot]
            return
        token = self.read(lane, column, output)
        yield
        transcript.tokens.append(token)
        if details and job.slot in details.logprobs:
            transcript.logprobs.append(details.logprobs[job.slot])
        yield
        transcript.stop = transcript.stops.push(transcript.tokens)
        if transcript.thinking:
            job.forced = transcript.thinking.forced(transcript.tokens)

    def read(self, lane: Lane | None, column: int, output: Output) -> int:
        return int(lane.read(column)[-1]) if lane else output.tokens.item(-1, column)
