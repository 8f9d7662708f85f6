"""The client's view: the chunks of a sequence must add up to its result."""

from collections import defaultdict

from testbed.checks.ledger import Ledger, Life
from testbed.core import events
from testbed.core.records import ChunkRecord, SequenceRecord


class ChunkChecks:
    def __init__(self, ledger: Ledger) -> None:
        self.ledger = ledger
        self._chunks: dict[tuple[int, int], list[ChunkRecord]] = defaultdict(list)
        self._complete: set[tuple[int, int]] = set()  # both by handle and sample

    def on_chunk(self, event: events.Chunk) -> None:
        if (stream := (event.request.handle, event.record.sample)) in self._complete:
            life = self.ledger.lives[event.request.handle]
            raise life.broke("one_final_chunk", "got a chunk after its result")
        self._chunks[stream].append(event.record)

    def on_result(self, event: events.Result) -> None:
        life, stream = (
            self.ledger.lives[event.request.handle],
            (event.request.handle, event.record.sample),
        )
        self._complete.add(stream)
        if problem := self._problem(life, event.record, self._chunks.pop(stream, [])):
            raise life.broke(*problem)

    def _problem(
        self, life: Life, record: SequenceRecord, chunks: list[ChunkRecord]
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
        options, sizes = life.request.source.options, [len(chunk.tokens) for chunk in chunks]
        interval = options.stream_interval or self.ledger.scenario.streaming.interval
        streams = options.stream and not life.request.beams
        due = [1, *[interval] * len(sizes)][: len(sizes)] if streams else [len(record.tokens)]
        # Tokens that come in one step, as accepted drafts do, may share a chunk.
        extras = [size - least for size, least in zip(sizes, due, strict=False)]
        if (
            len(sizes) > len(due)
            or min(extras[:-1], default=0) < 0
            or max(extras) >= life.most_at_once
        ):
            return "chunks_on_time", f"got chunks of {sizes} tokens at an interval of {interval}"
        return None
