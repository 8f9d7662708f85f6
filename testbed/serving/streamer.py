"""Cuts output into chunks: the first token at once, then every so many, then one final chunk."""

from collections.abc import Callable

from testbed.core.probe import Probe
from testbed.core.records import ChunkRecord
from testbed.engine.job import Job
from testbed.serving.transcript import Transcript
from testbed.sim.clock import Clock


class Streamer:
    """Owns the transcripts' cursors. `sink` takes the chunks, and may be None."""

    def __init__(
        self,
        clock: Clock,
        probe: Probe,
        sink: Callable[[ChunkRecord], None] | None,
        interval: int = 1,
        delay_ns: int = 0,
        crash_after: int | None = None,
    ) -> None:
        self.clock, self.probe, self.sink = clock, probe, sink
        self.interval, self.delay_ns, self.crash_after = interval, delay_ns, crash_after
        self.on_crash: Callable[[Job], None]  # set by the system
        self.listened_to = bool(sink or crash_after or probe.observers)
        self._outputs = 0

    def update(self, job: Job) -> None:
        """The job has a new token, and goes on."""
        options, transcript = job.settings.options, job.transcript
        unsent = len(transcript.tokens) - transcript.sent_tokens
        due = not transcript.sent_tokens or unsent >= (options.stream_interval or self.interval)
        if due and options.stream:
            self._send(job, job.sample, transcript, None)

    def finish(self, job: Job, sample: int, transcript: Transcript, outcome: str) -> None:
        """Send all that is left. A beam search finishes once for each beam that it returns."""
        self._send(job, sample, transcript, outcome)

    def _send(self, job: Job, sample: int, transcript: Transcript, outcome: str | None) -> None:
        first, pieces = transcript.sent_tokens, transcript.stops.pieces
        logprobs = [entry.logprob for entry in transcript.logprobs[first:]]
        chunk = ChunkRecord(
            id=job.request.id,
            submission=job.request.submission,
            sample=sample,
            time_ns=self.clock.now + self.delay_ns,
            tokens=transcript.tokens[first:],
            text="".join(pieces[transcript.sent_pieces :]) if job.settings.text else None,
            logprobs=logprobs if job.settings.sampling.logprobs and not job.search else None,
            final=outcome is not None,
            outcome=outcome,
            cached_local_tokens=max(job.cached_tokens, 0),
            cached_transferred_tokens=job.transferred_tokens,
            attempt=job.call.attempt,
        )
        transcript.sent_tokens, transcript.sent_pieces = len(transcript.tokens), len(pieces)
        self.probe.emit("chunk", job, chunk)
        if self.sink:
            self.sink(chunk)
        if outcome in (None, "length", "stop"):  # the others come from the front end
            self._outputs += 1
            if self._outputs == self.crash_after:
                self.on_crash(job)
