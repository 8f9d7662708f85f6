"""The client's view: the chunks of a sequence must add up to its result."""

from collections import defaultdict
from typing import Any

from testbed.checks.journal import name_of
from testbed.core.errors import InvariantError
from testbed.core.probe import Observer
from testbed.core.records import ChunkRecord, SequenceRecord
from testbed.engine.job import Job


class ChunkChecks(Observer):
    def __init__(self, interval: int) -> None:
        self.interval = interval
        self._chunks: dict[tuple[Job, int], list[ChunkRecord]] = defaultdict(list)

    def on_event(self, kind: str, subject: Any, detail: Any) -> None:
        if kind == "chunk":
            self._chunks[subject, detail.sample].append(detail)
        elif kind == "result":
            chunks = self._chunks.pop((subject, detail.sample), [])
            if problem := self._problem(subject, detail, chunks):
                raise InvariantError(problem[0], f"{name_of(subject)} {problem[1]}", subject.id)

    def on_idle(self, system: Any) -> None:
        for (job, _), chunks in self._chunks.items():
            if chunks[0].attempt == job.call.attempt:  # an abandoned attempt's just stop
                detail = f"{name_of(job)} got a chunk after its result"
                raise InvariantError("one_final_chunk", detail, job.id)

    def _problem(
        self, job: Job, record: SequenceRecord, chunks: list[ChunkRecord]
    ) -> tuple[str, str] | None:
        finals = sum(chunk.final for chunk in chunks)
        if finals != 1 or chunks[-1].outcome != record.outcome:
            return "one_final_chunk", f"ended as {record.outcome} with {finals} final chunks"
        extra = record.extra or {}
        sent = {
            "tokens": [token for chunk in chunks for token in chunk.tokens],
            "text": "".join(chunk.text or "" for chunk in chunks),
            "logprobs": [logprob for chunk in chunks for logprob in chunk.logprobs or ()],
        }
        result = {"tokens": record.tokens.tolist(), "text": "", "logprobs": [], **extra}
        if "\ufffd" in result["text"]:  # byte fallback can undo characters that were already sent
            del sent["text"]
        for name, streamed in sent.items():
            if streamed != result[name]:
                return "chunks_add_up", f"streamed the {name} {streamed!r}, not {result[name]!r}"
        if any(c.logprobs is not None and len(c.logprobs) != len(c.tokens) for c in chunks):
            return "chunks_add_up", "got a chunk whose logprobs and tokens are out of step"
        times = [chunk.time_ns for chunk in chunks]
        if times != sorted(times) or times[-1] != record.finish_ns:
            return "chunks_on_time", f"got chunks at {times} ns, and ended at {record.finish_ns}"
        if len(chunks) > 1 and times[0] != record.first_token_ns:
            return "chunks_on_time", f"got a token at {times[0]} ns, not {record.first_token_ns}"
        if chunks[-1].cached_local_tokens != record.cached_tokens:
            return "chunks_add_up", f"was told of {chunks[-1].cached_local_tokens} cached tokens"
        options, sizes = job.settings.options, [len(chunk.tokens) for chunk in chunks]
        streams = options.stream and not job.search
        interval = options.stream_interval or self.interval
        due = [1, *[interval] * len(sizes)][: len(sizes)] if streams else [len(record.tokens)]
        if sizes[:-1] != due[:-1] or sizes[-1] > due[-1]:
            return "chunks_on_time", f"got chunks of {sizes} tokens at an interval of {interval}"
        return None
