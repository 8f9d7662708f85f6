"""The tables of a run folder, from records."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from testbed.core.records import STEP_COLUMNS, ChunkRecord, SequenceRecord, by_field

_INTS, _FLOATS = pa.list_(pa.int32()), pa.list_(pa.float32())

# Null unless the request asked for them.
_EXTRA_COLUMNS = {
    "text": pa.string(),
    "score": pa.float64(),
    "logprobs": _FLOATS,
    "cumulative_logprob": pa.float64(),
    "top_tokens": pa.list_(_INTS),
    "top_logprobs": pa.list_(_FLOATS),
    "embedding": _FLOATS,
    "attempts": pa.int64(),
    "transferred_tokens": pa.int64(),
    "session": pa.string(),
    "turn": pa.int64(),
    "tenant": pa.string(),
}
_BY_TIER = "cached_tokens_by_tier"  # a column only in runs with tiers
_CHUNK_TYPES = {
    "id": pa.string(),
    "tokens": _INTS,
    "text": pa.string(),
    "logprobs": _FLOATS,
    "final": pa.bool_(),
    "outcome": pa.string(),
}


def _numbers(values: NDArray[Any]) -> pa.Array:
    """As `pa.array`, which would spend half a second on importing pandas."""
    values = np.ascontiguousarray(values)
    kind = pa.from_numpy_dtype(values.dtype)
    return pa.Array.from_buffers(kind, len(values), [None, pa.py_buffer(values)])


def _offsets(items: Sequence[Any]) -> NDArray[np.int32]:
    return np.fromiter(accumulate(map(len, items), initial=0), np.int32, len(items) + 1)


def _texts(values: Sequence[str]) -> pa.Array:
    encoded = [value.encode("utf-8", "replace") for value in values]
    buffers = [None, pa.py_buffer(_offsets(encoded)), pa.py_buffer(b"".join(encoded))]
    return pa.Array.from_buffers(pa.string(), len(values), buffers)


def steps_table(replica: int, first_step: int, steps: NDArray[np.int64]) -> pa.Table:
    counts = dict(zip(STEP_COLUMNS, steps.T, strict=True))
    start, end = counts.pop("start_ns"), counts.pop("end_ns")
    columns = {
        "step": first_step + np.arange(len(steps)),
        "replica": np.full(len(steps), replica),
        "time_ms": start / 1e6,
        "duration_ms": (end - start) / 1e6,
        **counts,
    }
    return pa.table({name: _numbers(values) for name, values in columns.items()})


def requests_table(records: Sequence[SequenceRecord]) -> pa.Table:
    fields = by_field(records)

    def whole(name: str) -> pa.Array:
        return _numbers(np.array(fields[name], np.int64))

    def milliseconds(name: str) -> pa.Array:
        times = np.array(fields[name], np.int64)
        return _numbers(np.where(times < 0, np.nan, times / 1e6))

    offsets = _offsets(fields["tokens"])
    tokens = np.concatenate([np.empty(0, np.int32), *fields["tokens"]], dtype=np.int32)
    columns = {
        "id": _texts(fields["id"]),
        "submission": whole("submission"),
        "sample": whole("sample"),
        "outcome": _texts(fields["outcome"]),
        "reason": _texts(fields["reason"]),
        "arrival_ms": milliseconds("arrival_ns"),
        "admitted_ms": milliseconds("admitted_ns"),
        "first_token_ms": milliseconds("first_token_ns"),
        "finish_ms": milliseconds("finish_ns"),
        "prompt_tokens": whole("prompt_tokens"),
        "cached_tokens": whole("cached_tokens"),
        "output_tokens": _numbers(np.diff(offsets).astype(np.int64)),
        "preemptions": whole("preemptions"),
        "replica": whole("replica"),
        "tokens": pa.ListArray.from_arrays(_numbers(offsets), _numbers(tokens)),
    }
    extras = fields["extra"]
    present = {name for extra in extras if extra for name in extra}
    for name, kind in _EXTRA_COLUMNS.items():
        if name in present:
            columns[name] = pa.array([extra.get(name) if extra else None for extra in extras], kind)
        else:
            columns[name] = pa.nulls(len(records), kind)
    if _BY_TIER in present:
        columns[_BY_TIER] = pa.array([extra[_BY_TIER] for extra in extras])
    if unknown := present - columns.keys():
        raise KeyError(f"requests.parquet has no column for {sorted(unknown)}")
    return pa.table(columns)


def with_all_columns(requests: pa.Table) -> pa.Table:
    """A stored table, with nulls in the columns that later versions have added."""
    for field in requests_table([]).schema:
        if field.name not in requests.column_names:
            requests = requests.append_column(field, pa.nulls(len(requests), field.type))
    return requests


def chunks_table(chunks: Sequence[ChunkRecord]) -> pa.Table:
    columns = {}
    for at, name in enumerate(ChunkRecord._fields):
        values: list[Any] = [chunk[at] for chunk in chunks]
        if name == "time_ns":
            columns["time_ms"] = pa.array(np.array(values) / 1e6)
        elif name != _BY_TIER:
            columns[name] = pa.array(values, _CHUNK_TYPES.get(name, pa.int64()))
        elif any(values):
            columns[name] = pa.array(values)
    return pa.table(columns)
