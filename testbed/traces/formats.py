"""Traces in the Azure, Mooncake, Vidur, BurstGPT and Bailian formats."""

import re
from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from testbed.core.errors import InputError
from testbed.core.pool import blocks_for
from testbed.scenario import limits
from testbed.scenario.prompts import text_key
from testbed.scenario.workload_schema import Trace
from testbed.traces.columns import UNIT_NAMES, CountColumn, Integers, TimeColumn
from testbed.traces.tables import Batch, Table, Wanted, plain_name, unit_in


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
}
_CUSTOM = Format("", "", "", None)
_BAILIAN_ONLY = {"chatid", "parentchatid"}
_NO_HASHES = -1


@dataclass
class TraceRows:
    """The requests to replay, in order of arrival."""

    arrival_ns: Integers
    prompt_len: Integers
    output_len: Integers
    hash_start: Integers  # where each row's ids begin in `hash_ids`
    hash_count: Integers  # negative for a row without them
    hash_ids: Integers
    hash_block_size: int
    report: dict[str, Any]  # accounts for every row of the file


def read_trace(spec: Trace) -> TraceRows:
    table = Table(spec.path, _wanted(spec), "; name yours under `workload.trace.columns`")
    batches = iter(table)
    first = next(batches, None)
    if first is None:
        raise InputError(f"{table.label}: the trace has no rows")
    name = spec.format or _detect(first, table.names)
    layout = FORMATS.get(name, _CUSTOM)
    block_size = spec.hash_block_size or layout.hash_block_size
    unit = spec.time_unit or UNIT_NAMES.get(unit_in(first.header["time"]) or "")
    times = TimeColumn("time", spec.decimal, spec.date_order, unit, layout.time_unit)
    prompts, outputs = (CountColumn(role, spec.decimal) for role in ("prompt_len", "output_len"))
    parts, rows = [], 0
    for batch in chain([first], batches):
        rows += len(batch.numbers)
        if rows > limits.REQUESTS:
            raise InputError(f"{table.label}: over the limit of {limits.REQUESTS:,} rows")
        times.add(batch)
        lengths = prompts.counts(batch)
        parts.append((lengths, outputs.counts(batch), *_hashes(batch, lengths, block_size)))
    prompt_len, output_len, hash_count, hash_ids = map(np.concatenate, zip(*parts, strict=True))
    elapsed = times.elapsed_ns()

    usable = np.flatnonzero((prompt_len > 0) & ((output_len > 0) | spec.embedding))
    if not len(usable):
        raise InputError(f"{table.label}: no row has both prompt and output tokens")
    if elapsed[0] > elapsed[-1] and (np.diff(elapsed) <= 0).all():
        usable = usable[::-1]  # a log with the newest row first, also among rows of one time
    kept = usable[np.argsort(elapsed[usable], kind="stable")][: spec.limit]
    arrival = elapsed[kept] - elapsed[kept[0]]
    if arrival[-1] / spec.speed > limits.TIME_MS * 1e6:
        raise InputError(f"{table.label}: lasts longer than the limit of {limits.TIME_MS:,} ms")
    if spec.speed != 1:
        arrival = np.rint(arrival / spec.speed).astype(np.int64)
    held = np.maximum(hash_count, 0)
    report = {
        "format": name,
        "rows": rows,
        "replayed": len(kept),
        "skipped_no_output": int(rows - len(usable) - np.sum(prompt_len == 0)),
        "skipped_no_prompt": int(np.sum(prompt_len == 0)),
        "beyond_limit": len(usable) - len(kept),
        "out_of_order": int(np.sum(np.diff(elapsed) < 0)),
        "without_hashes": int(np.sum(hash_count[kept] == _NO_HASHES)),
        "ignored_lines": table.ignored_lines,
    }
    return TraceRows(
        arrival,
        prompt_len[kept],
        np.maximum(output_len[kept], 1),
        (np.cumsum(held) - held)[kept],
        hash_count[kept],
        hash_ids,
        block_size,
        report,
    )


def _wanted(spec: Trace) -> dict[str, Wanted]:
    layouts = [FORMATS[spec.format]] if spec.format else FORMATS.values()
    wanted = {"hash_ids": Wanted(["hash_ids"], required=False)}
    for role in ("time", "prompt_len", "output_len"):
        names = {plain_name(getattr(each, role)): getattr(each, role) for each in layouts}
        wanted[role] = Wanted(list(names.values()))
    return wanted | {role: Wanted([name]) for role, name in spec.columns if name is not None}


def _detect(batch: Batch, names: list[str]) -> str:
    found = {role: plain_name(name) for role, name in batch.header.items()}
    for name, layout in FORMATS.items():
        if found["time"] == plain_name(layout.time) and (
            found["prompt_len"] == plain_name(layout.prompt_len)
            or found["output_len"] == plain_name(layout.output_len)
        ):
            bailian = name == "mooncake" and _BAILIAN_ONLY & set(map(plain_name, names))
            return "bailian" if bailian else name
    return "custom"


def _hashes(batch: Batch, lengths: Integers, block_size: int) -> tuple[Integers, Integers]:
    """How many hash ids each row has, and all of them."""
    counts = np.full(len(lengths), _NO_HASHES)
    ids: list[Any] = []
    for row, cell in enumerate(batch.columns.get("hash_ids", ())):
        if cell is None or cell == "":
            continue
        listed = cell if isinstance(cell, list) else re.findall(r"[^\s,;|\[\]()'\"]+", str(cell))
        length = int(lengths[row])
        if length and len(listed) != blocks_for(length, block_size):
            batch.fail(row, "hash_ids", _misfit(len(listed), length, block_size))
        counts[row] = len(listed)
        ids += listed
    if set(map(type, ids)) <= {int} and max(map(abs, ids), default=0) < 2**63:
        return counts, np.array(ids, np.int64)
    return counts, np.array([_hash_key(each) for each in ids], np.int64)


def _hash_key(hash_id: object) -> int:
    text = str(hash_id).strip().removesuffix(".0")
    small = re.fullmatch(r"-?[0-9]{1,19}", text) and abs(int(text)) < 2**63
    return int(text) if small else text_key(text)


def _misfit(count: int, length: int, block_size: int) -> str:
    needed = blocks_for(length, block_size)
    fitting = [2**power for power in range(16) if -(-length // 2**power) == count]
    fix = f"; `hash_block_size: {fitting[0]}` would fit this row" if fitting else ""
    return (
        f"has {count} ids, but {length} prompt tokens need {needed} "
        f"at a hash_block_size of {block_size}{fix}"
    )
