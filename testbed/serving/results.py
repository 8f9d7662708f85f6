"""A job's last word: the final chunk and the record of each sequence that it stands for."""

import numpy as np

from testbed.core.plan import Ints
from testbed.core.records import Recorder, SequenceRecord
from testbed.engine.job import NO_TOKENS, Ending, Job
from testbed.serving.outputs import Outputs
from testbed.serving.transcript import Transcript


class Results:
    def __init__(self, outputs: Outputs, recorder: Recorder) -> None:
        self.outputs, self.recorder = outputs, recorder
        self.streamer, self.probe = outputs.streamer, outputs.probe
        self.clock = self.streamer.clock
        self.sequences = 0
        self.last_ns = 0

    def report(self, job: Job, ending: Ending) -> None:
        if job.search:
            return self._report_beams(job, ending)
        tokens, first_ns = job.progress()
        if transcript := job.transcript:
            tokens = np.array(transcript.tokens, np.int32)
        if not len(tokens):
            first_ns = job.first_token_ns if ending[0] == "stop" else -1  # an embedding's
        self._send(job, job.sample, ending, tokens, first_ns, transcript, {})

    def _report_beams(self, job: Job, ending: Ending) -> None:
        assert job.search is not None
        found = job.search.finished if ending[0] == "length" else []
        for sample in range(job.settings.n):
            transcript = self.outputs.new_transcript(job)
            if sample >= len(found):
                if ending[0] == "length":
                    ending = "error", f"the search found only {len(found)} beams"
                self._send(job, sample, ending, NO_TOKENS, -1, transcript, {})
                continue
            beam = found[sample]
            transcript.tokens = list(beam.tokens)
            transcript.stops.flush(transcript.tokens[: len(beam.tokens) - beam.stopped])
            own = ("stop", f"stop token {beam.tokens[-1]}") if beam.stopped else ending
            tokens = np.array(beam.tokens, np.int32)
            scores: dict[str, object] = {"score": beam.score, "cumulative_logprob": beam.logprob}
            self._send(job, sample, own, tokens, job.first_token_ns, transcript, scores)

    def _send(
        self,
        job: Job,
        sample: int,
        ending: Ending,
        tokens: Ints,
        first_ns: int,
        transcript: Transcript | None,
        extra: dict[str, object],
    ) -> None:
        request, (outcome, reason), delay_ns = job.request, ending, self.streamer.delay_ns
        if outcome == "length" and job.max_tokens < request.max_tokens:
            reason = "the model's context is full"
        extra |= request.labels()
        if job.call.attempt:
            extra["attempts"] = job.call.attempt + 1
        if transcript:
            transcript.stops.flush(transcript.tokens)
            extra |= transcript.columns(job.settings.text)
            if self.streamer.listened_to:
                self.streamer.finish(job, sample, transcript, outcome)
        if job.transferred_tokens:
            extra["transferred_tokens"] = job.transferred_tokens
        self.last_ns = self.clock.now + delay_ns
        record = SequenceRecord(
            request.id,
            request.submission,
            sample,
            outcome,
            reason,
            request.arrival_ns,
            first_ns + delay_ns if first_ns >= 0 else -1,
            self.last_ns,
            request.prompt_len,
            max(job.cached_tokens, 0),
            job.preemptions,
            job.engine.replica if job.engine else -1,
            tokens,
            extra or None,
        )
        self.sequences += 1
        if self.probe.observers:
            self.probe.emit("result", job, record)
        self.recorder.add_sequence(record)
        if request.on_result:
            request.on_result(record)
