"""Holds a run against what its scenario expects."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

from testbed.core.arguments import nearest
from testbed.core.errors import InputError
from testbed.results.summary import flatten
from testbed.scenario.schema import Expect


def meets(actual: Any, wanted: Any) -> bool:
    """`wanted` is a value, bounds as `{min, max}`, or `{contains: text}`."""
    if isinstance(wanted, Mapping):
        if "contains" in wanted:
            return isinstance(actual, str) and str(wanted["contains"]) in actual
        low, high = wanted.get("min", -math.inf), wanted.get("max", math.inf)
        numbers = isinstance(low, int | float) and isinstance(high, int | float)
        if not numbers or not wanted or wanted.keys() - {"min", "max"}:
            raise InputError(f"expect: bounds are numbers under min and max, not {wanted}")
        return isinstance(actual, int | float) and low <= actual <= high
    if isinstance(actual, float) and isinstance(wanted, int | float):
        return math.isclose(actual, wanted, rel_tol=1e-9)
    return actual == wanted


def unmet_in_summary(summary: Mapping[str, Any], wanted: Mapping[str, Any]) -> Iterator[str]:
    flat = flatten(summary)
    for key, value in wanted.items():
        if isinstance(value, Mapping) and not value.keys() <= {"min", "max", "contains"}:
            yield from unmet_in_summary(summary, {f"{key}.{k}": v for k, v in value.items()})
            continue
        if key not in flat and not key.startswith("counters."):
            raise InputError(f"the summary has no {key!r}{nearest(key, flat)}")
        actual = flat.get(key, 0)  # a counter that was never reached is absent
        if not meets(actual, value):
            yield f"{key} is {actual!r}, expected {value!r}"


def unmet(expect: Expect, run: Any) -> list[str]:
    found = list(unmet_in_summary(run.summary, expect.summary))
    for name, wanted in expect.requests.items():
        rows = run.requests[run.requests["id"] == name].to_dict("records")
        each = wanted if isinstance(wanted, list) else [wanted] * max(len(rows), 1)
        if len(rows) != len(each):
            found.append(f"request {name} has {len(rows)} rows, expected {len(each)}")
            continue
        for number, (row, columns) in enumerate(zip(rows, each, strict=True)):
            for column, value in columns.items():
                if column not in row:
                    raise InputError(
                        f"expect.requests.{name}: no column {column!r}{nearest(column, row)}"
                    )
                actual = row[column].tolist() if hasattr(row[column], "tolist") else row[column]
                if not meets(actual, value):
                    found.append(
                        f"request {name}, row {number}: {column} is {actual!r}, expected {value!r}"
                    )
    return found
