"""A run's latencies beside those of requests that were measured on a real server."""

from collections.abc import Mapping
from decimal import Decimal
from typing import Any

import numpy as np
import pandas as pd

from testbed.core.errors import InputError
from testbed.results.summary import COMPLETED, LATENCIES, STATISTICS, latencies, statistics
from testbed.traces.columns import NS_PER, UNIT_NAMES, CountColumn, NumberColumn
from testbed.traces.tables import Table, Wanted, unit_in

_TIMES = {
    "arrival": Wanted(["queued_ts", "arrival_s", "arrival_ms", "arrival"]),
    "first_token": Wanted(["first_token_ts", "first_token_s", "first_token_ms", "first_token"]),
    "finish": Wanted(["last_token_ts", "finish_s", "finish_ms", "finish"]),
}
_OUTPUT = Wanted(["output_toks", "output_tokens", "output_length"])


def read_measured(source: Any) -> dict[str, Any]:
    """TTFT, TPOT and end-to-end time of each request, in milliseconds."""
    table = Table(source, _TIMES | {"output": _OUTPUT})
    readers = {role: NumberColumn(role) for role in _TIMES}
    outputs, rows = CountColumn("output"), []
    for batch in table:
        columns = []
        for role, reader in readers.items():
            unit = UNIT_NAMES.get(unit_in(batch.header[role]) or "", "s")
            columns.append(
                [time * NS_PER[unit] / Decimal(10**6) for time in reader.decimals(batch)]
            )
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
