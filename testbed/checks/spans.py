"""Full checks see single steps. A second run, in spans and unwatched, must give the same."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from testbed.core.errors import InvariantError
from testbed.core.records import ChunkRecord, Recorder, SequenceRecord

_SAME_IN_SUMMARY = ("outcomes", "token_digest", "steps", "digest", "cached_tokens", "speculative")


class Recording:
    """A `Recorder` that keeps what digests leave out: logprobs, text, reasons, times and chunks."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self.sequences: dict[tuple[str, int, int], dict[str, Any]] = {}

    def __getattr__(self, name: str) -> Any:
        return getattr(self._recorder, name)

    def add_steps(self, replica: int, steps: NDArray[np.int64]) -> None:
        self._recorder.add_steps(replica, steps)

    def add_sequence(self, record: SequenceRecord) -> None:
        columns = record._asdict() | {"tokens": record.tokens.tolist()}
        columns |= columns.pop("extra") or {}
        self.sequences.setdefault(record[:3], {}).update(columns)
        self._recorder.add_sequence(record)

    def add_chunk(self, chunk: ChunkRecord) -> None:
        self.sequences.setdefault(chunk[:3], {}).setdefault("chunks", []).append(chunk[3:])
        self._recorder.add_chunk(chunk)


def compare(single: Recording, spans: Recording, summaries: Sequence[Mapping[str, Any]]) -> None:
    for key, columns in single.sequences.items():
        _require_equal(columns, spans.sequences.get(key, {}), columns, request=key[0])
    _require_equal(summaries[0], summaries[1], _SAME_IN_SUMMARY)


def _require_equal(
    single: Mapping[str, Any],
    spans: Mapping[str, Any],
    keys: Iterable[str],
    request: str | None = None,
) -> None:
    for key in keys:
        if repr(single.get(key)) != repr(spans.get(key)):  # NaN is not equal to itself
            detail = f"{key} is {single.get(key)} in single steps, and {spans.get(key)} in spans"
            raise InvariantError("spans_equal_single_steps", detail, request)
