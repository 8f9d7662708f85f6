"""Finds a trace's format, and reads its rows."""

from collections.abc import Iterable
from itertools import chain
from typing import NamedTuple

import numpy as np

from testbed.core.errors import InputError
from testbed.scenario import limits
from testbed.scenario.workload_schema import Trace
from testbed.traces.columns import CountColumn, Integers, TimeColumn
from testbed.traces.conversations import read_conversations
from testbed.traces.hashes import NO_HASHES, read_hashes
from testbed.traces.rows import TraceRows
from testbed.traces.sessions import SessionColumns
from testbed.traces.tables import Batch, Table, Wanted
from testbed.traces.units import plain_name


class Format(NamedTuple):
    time: str
    prompt_len: str
    output_len: str
    time_unit: str | None
    hash_block_size: int = 512


FORMATS = {
    "azure": Format("TIMESTAMP", "ContextTokens", "GeneratedTokens", None),
    "mooncake": Format("timestamp", "input_length", "output_length", "ms"),
    "vidur": Format("arrived_at", "num_prefill_tokens", "num_decode_tokens", "s"),
    "burstgpt": Format("Timestamp", "Request tokens", "Response tokens", "s"),
    "bailian": Format("timestamp", "input_length", "output_length", "s", 16),
    "vllm": Format("start_times", "input_lens", "output_lens", "s"),
}
_CUSTOM = Format("", "", "", None)
_BAILIAN_ONLY = {"chatid", "parentchatid"}
_OPTIONAL = {
    "hash_ids": ["hash_ids"],
    "session": ["session_id"],
    "delay": ["delay", "delay_ms"],
    "chat": ["chat_id"],
    "parent": ["parent_chat_id"],
    "messages": ["conversations", "conversation", "messages"],
    "max_concurrency": ["max_concurrency"],
}
_SET_PACE = "set `rate` or `concurrency` under `workload.trace`"


def read_trace(spec: Trace, model_tokenizer: str | None = None) -> TraceRows:
    table = Table(spec.path, _wanted(spec), "; name yours under `workload.trace.columns`")
    batches = iter(table)
    first = next(batches, None)
    if first is None:
        raise InputError(f"{table.label}: the trace has no rows")
    if "prompt_len" in first.header and "output_len" in first.header and spec.format != "sharegpt":
        rows = _read_lengths(spec, table, first, batches)
    elif "messages" not in first.header or first.header.keys() & {"prompt_len", "output_len"}:
        raise InputError(
            f"{table.label}: needs the lengths of both prompt and output, or else whole "
            "conversations with their answers and no lengths"
        )
    elif spec.paced:
        rows = read_conversations(spec, chain([first], batches), spec.tokenizer or model_tokenizer)
    else:
        raise InputError(f"{table.label}: conversations have no times; {_SET_PACE}")
    rows.report["ignored_lines"] = table.ignored_lines
    rows.notes += _notes(spec, rows, first)
    return rows


def _read_lengths(spec: Trace, table: Table, first: Batch, batches: Iterable[Batch]) -> TraceRows:
    timed = "time" in first.header
    if not timed and not spec.paced:
        raise InputError(
            f"{table.label}: no column of times among {', '.join(table.names[:30]):.400}; "
            f"name it under `workload.trace.columns`, or {_SET_PACE}"
        )
    name = spec.format or _detect(first, table.names)
    layout = FORMATS.get(name, _CUSTOM)
    block_size = spec.hash_block_size or layout.hash_block_size
    times = TimeColumn("time", spec.decimal, spec.date_order, spec.time_unit, layout.time_unit)
    prompts, outputs = (CountColumn(role, spec.decimal) for role in ("prompt_len", "output_len"))
    sessions, parts, rows = SessionColumns(spec), [], 0
    for batch in chain([first], batches):
        with_times = sessions.add(batch, rows)
        rows += len(batch.numbers)
        if rows > limits.REQUESTS:
            raise InputError(f"{table.label}: over the limit of {limits.REQUESTS:,} rows")
        if timed and with_times.numbers:
            times.add(with_times)
        lengths = prompts.counts(batch)
        parts.append((lengths, outputs.counts(batch), *read_hashes(batch, lengths, block_size)))
    prompt_len, output_len, hash_count, hash_ids = map(np.concatenate, zip(*parts, strict=True))
    elapsed = sessions.spread(times.elapsed_ns()) if timed else np.zeros(rows, np.int64)

    usable = np.flatnonzero((prompt_len > 0) & ((output_len > 0) | spec.embedding))
    if not len(usable):
        raise InputError(f"{table.label}: no row has both prompt and output tokens")
    if elapsed[0] > elapsed[-1] and (np.diff(elapsed) <= 0).all() and not sessions.untimed:
        usable = usable[::-1]  # a log with the newest row first, also among rows of one time
    kept = usable[np.argsort(elapsed[usable], kind="stable")][: spec.limit]
    held = np.maximum(hash_count, 0)
    report = {
        "format": name,
        "rows": rows,
        "replayed": len(kept),
        "skipped_no_output": int(rows - len(usable) - np.sum(prompt_len == 0)),
        "skipped_no_prompt": int(np.sum(prompt_len == 0)),
        "beyond_limit": len(usable) - len(kept),
        "out_of_order": int(np.sum(np.diff(elapsed) < 0)),
        "without_hashes": int(np.sum(hash_count[kept] == NO_HASHES)),
    }
    turns = sessions.turns(kept)
    undelayed = f"turns without a time or a delay, which wait `think_ms`: {sessions.undelayed:,}"
    return TraceRows(
        _arrivals(spec, elapsed[kept] - elapsed[kept[0]], table.label),
        prompt_len[kept],
        np.maximum(output_len[kept], 1),
        (np.cumsum(held) - held)[kept],
        hash_count[kept],
        hash_ids,
        block_size,
        report,
        turns,
        only_new_tokens=spec.turn_input == "new",
        notes=[undelayed] if sessions.undelayed else [],
    )


def _arrivals(spec: Trace, elapsed: Integers, label: str) -> Integers:
    if spec.paced:
        return np.zeros_like(elapsed)
    if elapsed[-1] / spec.speed > limits.TIME_MS * 1e6:
        raise InputError(f"{label}: lasts longer than the limit of {limits.TIME_MS:,} ms")
    return elapsed if spec.speed == 1 else np.rint(elapsed / spec.speed).astype(np.int64)


def _notes(spec: Trace, rows: TraceRows, first: Batch) -> Iterable[str]:
    """What the scenario asks for and the file does not have, and the other way round."""
    given, name = spec.model_fields_set, rows.report["format"]
    later = {row: turn for row, turn in rows.turns.items() if turn.before >= 0}
    if not later and (spec.sessions == "wait" or spec.turn_input == "new" or spec.think_ms):
        yield "no session has a second turn, so sessions, turn_input and think_ms did nothing"
    elif not rows.waits and (spec.think_ms or (later and "delay" in first.header)):
        yield "turns kept their recorded times; `sessions: wait` would apply delay or think_ms"
    if "turn_input" not in given and name not in ("bailian", "sharegpt"):
        so_far = rows.prompt_len + rows.output_len
        if short := sum(rows.prompt_len[row] < so_far[each.before] for row, each in later.items()):
            yield (
                f"turns shorter than their session so far: {short:,}; "
                "if rows count only their new tokens, set `turn_input: new`"
            )
    if spec.tokenizer and name != "sharegpt":
        yield "the trace has lengths, so its tokenizer was not used"
    if name == "vllm" and not spec.paced and (most := first.columns.get("max_concurrency", [0])[0]):
        yield f"this was measured in a closed loop, which `concurrency: {most!s:.9}` would repeat"


def _wanted(spec: Trace) -> dict[str, Wanted]:
    layouts = [FORMATS[spec.format]] if spec.format in FORMATS else FORMATS.values()
    wanted = {role: Wanted(names, required=False) for role, names in _OPTIONAL.items()}
    for role in ("time", "prompt_len", "output_len"):
        names = {plain_name(getattr(each, role)): getattr(each, role) for each in layouts}
        wanted[role] = Wanted(list(names.values()), role != "time", unless=["messages"])
    for role, name in spec.columns:
        if name is not None:  # in JSON, a session's later turns may leave out their time
            wanted[role] = Wanted([name], unless=["session"] if role in ("time", "delay") else [])
    return wanted


def _detect(batch: Batch, names: list[str]) -> str:
    found = {role: plain_name(name) for role, name in batch.header.items()}
    for name, layout in FORMATS.items():
        if found.get("time", plain_name(layout.time)) == plain_name(layout.time) and (
            found["prompt_len"] == plain_name(layout.prompt_len)
            or found["output_len"] == plain_name(layout.output_len)
        ):
            bailian = name == "mooncake" and _BAILIAN_ONLY & set(map(plain_name, names))
            return "bailian" if bailian else name
    return "custom"
