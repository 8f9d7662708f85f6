"""A run's latencies beside those of requests that were measured on a real server."""

from collections.abc import Mapping
from dataclasses import replace
from decimal import Decimal
from typing import Any

import numpy as np
import pandas as pd

from testbed.core.errors import InputError
from testbed.results.summary import COMPLETED, LATENCIES, STATISTICS, latencies, statistics
from testbed.traces.columns import CountColumn, NumberColumn
from testbed.traces.tables import Batch, Table, Wanted

_TIMES = {
    "arrival": ["queued_ts", "arrival_s", "arrival_ms", "arrival"],
    "first_token": ["first_token_ts", "first_token_s", "first_token_ms", "first_token"],
    "finish": ["last_token_ts", "finish_s", "finish_ms", "finish"],
}
_WANTED = {
    **{role: Wanted(names, unless=["ttfts"]) for role, names in _TIMES.items()},
    "output": Wanted(["output_toks", "output_tokens", "output_length", "output_lens"]),
    **{role: Wanted([role], required=False) for role in ("ttfts", "itls", "latencies")},
}


def read_measured(source: Any) -> dict[str, Any]:
    """TTFT, TPOT and end-to-end time of each request, in milliseconds."""
    table = Table(source, _WANTED)
    readers = {role: NumberColumn(role) for role in _TIMES}
    outputs, rows = CountColumn("output"), []
    for batch in table:
        if not _TIMES.keys() <= batch.header.keys():
            batch = _from_vllm_bench(batch.only(np.flatnonzero(outputs.counts(batch)).tolist()))
            if not batch.numbers:
                continue
        columns = [
            [time / Decimal(10**6) for time in reader.times_ns(batch, "s")]
            for reader in readers.values()
        ]
        counts = outputs.counts(batch)
        for row, (arrival, first, finish) in enumerate(zip(*columns, strict=True)):
            if not arrival <= first <= finish:
                batch.fail(row, "first_token", "should lie between the arrival and the last token")
            if finish - arrival > 10**12:
                batch.fail(row, "finish", "is too long after the arrival")
            rows.append((float(first - arrival), float(finish - arrival), counts[row]))
    if not rows:
        raise InputError(f"{table.label}: has no requests")
    return latencies(0, *np.array(rows).T)


def _from_vllm_bench(batch: Batch) -> Batch:
    """It times each request from its own start. Older versions save no `latencies`."""
    first = batch.columns["ttfts"]
    try:
        last = batch.columns.get("latencies") or [
            float(ttft) + sum(map(float, gaps))
            for ttft, gaps in zip(first, batch.columns["itls"], strict=True)
        ]
    except (KeyError, TypeError, ValueError):
        raise InputError(f"{batch.source}: `ttfts` and `itls` should hold numbers") from None
    columns = {"arrival": [0] * len(first), "first_token": first, "finish": last}
    header = {"arrival": "start_times", "first_token": "ttfts", "finish": "latencies"}
    return replace(batch, header={**batch.header, **header}, columns={**batch.columns, **columns})


def compare(summary: Mapping[str, Any], source: Any) -> pd.DataFrame:
    times = read_measured(source)
    completed = sum(summary["outcomes"][outcome] for outcome in COMPLETED)
    rows: list[tuple[Any, ...]] = [("requests", "count", completed, len(times["e2e_ms"]))]
    for latency in LATENCIES:
        measured = statistics(times[latency])
        rows += [(latency, name, summary[latency][name], measured[name]) for name in STATISTICS]
    table = pd.DataFrame(rows, columns=["metric", "statistic", "simulated", "measured"])
    table = table.astype({"simulated": float, "measured": float})
    table["error_percent"] = 100 * (table["simulated"] / table["measured"] - 1)
    return table
