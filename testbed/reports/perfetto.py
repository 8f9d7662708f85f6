"""A run in the Trace Event Format, which ui.perfetto.dev opens."""

import gzip
import heapq
import io
import json
import math
import os
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from testbed.core.errors import InputError
from testbed.core.overwriting import Made, checked_target
from testbed.results.atomic import write_file
from testbed.results.display import printable, sequence_name
from testbed.results.sources import OneRun, as_run

Event = dict[str, Any]

_COUNTERS = ("running", "waiting", "used_blocks", "shared_blocks", "cached_blocks", "free_blocks")
_STEP_FACTS = ("step", "batch_tokens", "sampled_tokens", "preemptions")
_REQUEST_FACTS = (
    *("id", "sample", "outcome", "reason", "replica"),
    *("prompt_tokens", "cached_tokens", "output_tokens", "preemptions"),
)
# Perfetto takes these for process and thread ids, which share one range and start at 1.
_FIRST_REPLICA, _REQUESTS = 1, 10_000


def to_perfetto(
    run: OneRun, out: str | os.PathLike[str], *, between_ms: Sequence[float] | None = None
) -> Path:
    """Write a run, or what overlaps the stretch `between_ms`, as a trace; `.gz` compresses it."""
    run = as_run(run)
    path = checked_target(out, Made.PERFETTO_TRACE)
    if between_ms is not None and not (len(between_ms) == 2 and between_ms[0] < between_ms[1]):
        raise InputError(f"the stretch should be two rising times in ms, not {between_ms}")
    start, end = (0, math.inf) if between_ms is None else between_ms
    steps, requests = run.steps, run.requests
    steps = steps[(steps["time_ms"] + steps["duration_ms"] >= start) & (steps["time_ms"] <= end)]
    requests = requests[(requests["finish_ms"] >= start) & (requests["arrival_ms"] <= end)]

    content = io.BytesIO()
    packed = path.suffix == ".gz"
    with gzip.GzipFile("", "wb", 3, content, mtime=0) if packed else nullcontext(content) as file:
        encode = json.JSONEncoder(separators=(",", ":")).encode
        file.write(b'{"displayTimeUnit":"ms","traceEvents":[\n')
        for at, event in enumerate(_events(steps, requests)):
            file.write(f"{',' if at else ''}{encode(event)}\n".encode())
        file.write(b"]}\n")
    write_file(path, content.getvalue(), Made.PERFETTO_TRACE)
    return path


def _events(steps: pd.DataFrame, requests: pd.DataFrame) -> Iterator[Event]:
    for replica in sorted(steps["replica"].unique().tolist()):
        track = _FIRST_REPLICA + replica
        yield _name("process", track, track, f"replica {replica}, track")  # Perfetto adds the id
        yield _name("thread", track, track, "steps")
        yield from _steps(track, steps[steps["replica"] == replica])
    yield _name("process", _REQUESTS, _REQUESTS, "requests, track")
    yield from _requests(requests)


def _steps(track: int, steps: pd.DataFrame) -> Iterator[Event]:
    starts = _microseconds(steps["time_ms"])
    ends = _microseconds(steps["time_ms"] + steps["duration_ms"])
    facts = steps[list(_STEP_FACTS)].itertuples(index=False)
    prefills = (steps["batch_tokens"] > steps["sampled_tokens"]).tolist()
    for start, end, prefill, row in zip(
        starts.tolist(), ends.tolist(), prefills, facts, strict=True
    ):
        event = _slice(track, track, "with prefill" if prefill else "decode", start, end)
        yield event | {"args": dict(zip(_STEP_FACTS, row, strict=True))}

    idle = np.flatnonzero(ends < np.append(starts[1:], np.inf))
    for name in _COUNTERS:
        times, values = starts, steps[name].to_numpy()
        if name in ("running", "waiting"):
            times, values = np.insert(times, idle + 1, ends[idle]), np.insert(values, idle + 1, 0)
        changed = np.diff(values, prepend=-1) != 0
        unit = "blocks" if name.endswith("_blocks") else "sequences"
        head = {"ph": "C", "pid": track, "name": name.removesuffix("_blocks")}
        for time, value in zip(times[changed].tolist(), values[changed].tolist(), strict=True):
            yield head | {"ts": time, "args": {unit: value}}


def _requests(requests: pd.DataFrame) -> Iterator[Event]:
    """Slices on one track must nest, so each sequence takes the lowest lane that is free."""
    arrivals, finishes = (_microseconds(requests[name]) for name in ("arrival_ms", "finish_ms"))
    firsts = _microseconds(requests["first_token_ms"].fillna(requests["finish_ms"]))
    times = zip(arrivals.tolist(), firsts.tolist(), finishes.tolist(), strict=True)
    taken: list[tuple[int, int]] = []
    free: list[int] = []
    for row, (arrival, first, finish) in zip(requests.itertuples(), times, strict=True):
        while taken and taken[0][0] < arrival:
            heapq.heappush(free, heapq.heappop(taken)[1])
        if free:
            lane = heapq.heappop(free)
        else:
            lane = _REQUESTS + 1 + len(taken)
            yield _name("thread", _REQUESTS, lane, "lane")
        heapq.heappush(taken, (finish, lane))
        facts = {name: getattr(row, name) for name in _REQUEST_FACTS}
        name = printable(sequence_name(row))
        yield _slice(_REQUESTS, lane, name, arrival, finish) | {"args": facts}
        for phase, start, end in (("until first token", arrival, first), ("output", first, finish)):
            if start < end:
                yield _slice(_REQUESTS, lane, phase, start, end)


def _microseconds(milliseconds: pd.Series) -> Any:
    """Whole numbers, or rounding would let neighbouring slices overlap."""
    return np.rint(milliseconds.to_numpy() * 1e6).astype(np.int64) // 1000


def _slice(process: int, thread: int, name: str, start: int, end: int) -> Event:
    return {"ph": "X", "pid": process, "tid": thread, "name": name, "ts": start, "dur": end - start}


def _name(kind: str, process: int, thread: int, name: str) -> Event:
    return {
        "ph": "M",
        "pid": process,
        "tid": thread,
        "name": f"{kind}_name",
        "args": {"name": name},
    }
