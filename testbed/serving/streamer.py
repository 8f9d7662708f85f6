"""Cuts output into chunks: the first token at once, then every so many, then one final chunk."""

from collections.abc import Callable, Sequence
from itertools import chain, repeat

from testbed.core import events
from testbed.core.probe import Probe
from testbed.core.records import ChunkRecord
from testbed.serving.job import Job
from testbed.serving.output_buffer import OutputBuffer
from testbed.serving.transcript import Transcript


class Streamer:
    """Owns the transcripts' cursors. `sink` takes the chunks, and may be None."""

    def __init__(
        self,
        buffer: OutputBuffer,
        probe: Probe,
        sink: Callable[[ChunkRecord], None] | None,
        delay_ns: int = 0,
        crash_after: int | None = None,
        tiers: Sequence[str] = (),
    ) -> None:
        self.buffer, self.probe, self.sink = buffer, probe, sink
        self.delay_ns, self.crash_after, self.tiers = delay_ns, crash_after, tiers
        self.listened_to = bool(sink or crash_after or probe.observers)
        self.crashed: list[int] = []  # the replica that sent one chunk too many, until it is killed
        self._outputs = 0

    def update(self, job: Job, transcript: Transcript, now_ns: int) -> None:
        """The job has new tokens, and goes on."""
        interval, sent = job.settings.interval, transcript.sent_tokens
        if interval and len(transcript.tokens) - sent >= (interval if sent else 1):
            self._send(job, job.sample, transcript, None, now_ns)

    def finish(
        self, job: Job, sample: int, transcript: Transcript, outcome: str, now_ns: int
    ) -> None:
        """Send all that is left. A beam search finishes once for each beam that it returns."""
        self._send(job, sample, transcript, outcome, now_ns)

    def cached_by_tier(self, job: Job) -> dict[str, int]:
        names = ["device", *self.tiers]
        return dict(zip(names, chain(job.cached, repeat(0)), strict=False))

    def _send(
        self, job: Job, sample: int, transcript: Transcript, outcome: str | None, now_ns: int
    ) -> None:
        first, pieces, logprobs = transcript.sent_tokens, transcript.stops.pieces, None
        if job.settings.sampling.logprobs and not job.settings.beams:
            logprobs = self.buffer.logprobs(job.handle, first, len(transcript.tokens))
        chunk = ChunkRecord(
            id=job.request.id,
            submission=job.request.submission,
            sample=sample,
            time_ns=now_ns + self.delay_ns,
            tokens=transcript.tokens[first:],
            text="".join(pieces[transcript.sent_pieces :]) if job.settings.text else None,
            logprobs=logprobs,
            final=outcome is not None,
            outcome=outcome,
            cached_local_tokens=sum(job.cached),
            cached_transferred_tokens=job.transferred_tokens,
            attempt=job.call.attempt,
            cached_tokens_by_tier=self.cached_by_tier(job) if self.tiers else None,
        )
        transcript.sent_tokens, transcript.sent_pieces = len(transcript.tokens), len(pieces)
        if self.probe.observers:
            self.probe.emit(events.Chunk(job.engine_request, chunk))
        if self.sink:
            self.sink(chunk)
        if outcome in (None, "length", "stop"):  # the others come from the front end
            self._outputs += 1
            if self._outputs == self.crash_after:
                self.crashed.append(job.replica)
