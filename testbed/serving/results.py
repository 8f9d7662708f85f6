"""A job's last word: the final chunk and the record of each sequence that it stands for."""

from dataclasses import replace

import numpy as np

from testbed.core import events
from testbed.core.records import Recorder, SequenceRecord
from testbed.serving.job import Ending, Job
from testbed.serving.output_buffer import NO_OUTPUT, Output
from testbed.serving.outputs import Outputs
from testbed.serving.streamer import Streamer
from testbed.serving.transcript import Transcript
from testbed.sim.clock import Clock


class Results:
    def __init__(
        self, outputs: Outputs, streamer: Streamer, recorder: Recorder, clock: Clock
    ) -> None:
        self.outputs, self.streamer, self.recorder, self.clock = outputs, streamer, recorder, clock
        self.buffer, self.probe = streamer.buffer, streamer.probe
        self.sequences = 0
        self.last_ns = 0

    def report(self, job: Job, ending: Ending) -> None:
        if job.settings.beams:
            return self._report_beams(job, ending)
        transcript, extra = job.transcript, {}
        if transcript:
            self._close_stream(job, job.sample, transcript, ending[0])
        output = self.buffer.close(job.handle, self.clock.now)
        if transcript:
            output = replace(output, tokens=np.array(transcript.tokens, np.int32))
        elif job.settings.text or ending[0] == "stop":
            transcript = self._read_through(job, output.tokens.tolist())
        if ending[0] == "stop" and job.embedding is not None:
            ending, extra = ("stop", "embedding"), {"embedding": job.embedding.tolist()}
            output = replace(output, first_ns=job.first_token_ns)
        elif ending[0] == "stop" and transcript and transcript.stop:
            self.probe.count(transcript.stop.kind)
            ending = "stop", transcript.stop.reason
        elif not len(output.tokens):
            output = NO_OUTPUT
        if output.logprobs is not None and len(output.tokens):
            extra |= _logprob_columns(output)
        self._record(job, job.sample, ending, output, transcript, extra)

    def _read_through(self, job: Job, tokens: list[int]) -> Transcript:
        """The text and the stop of a job that nobody watched. Without text, only the end counts."""
        transcript = job.sampled
        if transcript is None or transcript.tokens != tokens:
            stops = self.outputs.new_stops(job)
            transcript = Transcript(stops, [] if job.settings.text else tokens[:-1])
        for token in tokens[len(transcript.tokens) :]:
            transcript.tokens.append(token)
            transcript.stop = transcript.stops.push(transcript.tokens)
        transcript.stops.flush(transcript.tokens)
        return transcript

    def _report_beams(self, job: Job, ending: Ending) -> None:
        found = job.beams if ending[0] == "length" else []
        for sample in range(job.settings.n):
            transcript, output, own = Transcript(self.outputs.new_stops(job)), NO_OUTPUT, ending
            scores: dict[str, object] = {}
            if sample < len(found):
                beam = found[sample]
                transcript.tokens = list(beam.tokens)
                transcript.stops.flush(transcript.tokens[: len(beam.tokens) - beam.stopped])
                own = ("stop", f"stop token {beam.tokens[-1]}") if beam.stopped else ending
                output = Output(np.array(beam.tokens, np.int32), job.first_token_ns)
                scores = {"score": beam.score, "cumulative_logprob": beam.logprob}
            elif ending[0] == "length":
                own = "error", f"the search found only {len(found)} beams"
            self._close_stream(job, sample, transcript, own[0])
            self._record(job, sample, own, output, transcript, scores)

    def _close_stream(self, job: Job, sample: int, transcript: Transcript, outcome: str) -> None:
        transcript.stops.flush(transcript.tokens)
        if self.streamer.listened_to:
            self.streamer.finish(job, sample, transcript, outcome, self.clock.now)

    def _record(
        self,
        job: Job,
        sample: int,
        ending: Ending,
        output: Output,
        transcript: Transcript | None,
        extra: dict[str, object],
    ) -> None:
        request, (outcome, reason), delay_ns = job.request, ending, self.streamer.delay_ns
        if outcome == "length" and job.engine_request.max_tokens < request.max_tokens:
            reason = "the model's context is full"
        if job.call.attempt:
            extra["attempts"] = job.call.attempt + 1
        if transcript and job.settings.text:
            extra["text"] = transcript.stops.text
        if job.transferred_tokens:
            extra["transferred_tokens"] = job.transferred_tokens
        if self.streamer.tiers:
            extra["cached_tokens_by_tier"] = self.streamer.cached_by_tier(job)
        if request.session is not None or job.settings.tenant:
            extra |= request.labels()
        self.last_ns = self.clock.now + delay_ns
        record = SequenceRecord(
            request.id,
            request.submission,
            sample,
            outcome,
            reason,
            request.arrival_ns,
            output.first_ns + delay_ns if output.first_ns >= 0 else -1,
            self.last_ns,
            request.prompt_len,
            sum(job.cached),
            job.preemptions,
            job.replica,
            output.tokens,
            extra or None,
            job.admitted_ns,
        )
        self.sequences += 1
        if self.probe.observers:
            self.probe.emit(events.Result(job.engine_request, record))
        self.recorder.add_sequence(record)
        if request.on_result:
            request.on_result(record)


def _logprob_columns(output: Output) -> dict[str, object]:
    assert output.logprobs is not None
    assert output.top_tokens is not None and output.top_logprobs is not None
    count = len(output.tokens)  # a transcript may have taken fewer than were emitted
    drawn = output.logprobs[:count]
    columns: dict[str, object] = {
        "logprobs": drawn.tolist(),
        "cumulative_logprob": np.add.accumulate(drawn).item(-1),
    }
    if output.top_tokens.size and any(listed := (output.top_tokens[:count] >= 0).sum(1).tolist()):
        for name, rows in ("top_tokens", output.top_tokens), ("top_logprobs", output.top_logprobs):
            columns[name] = [row[:n] for row, n in zip(rows[:count].tolist(), listed, strict=True)]
    return columns
