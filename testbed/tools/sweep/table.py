"""A sweep's tables: a row for each run, and a row for each point with its confidence intervals."""

import json
import math
from collections.abc import Sequence
from functools import cache
from typing import Any

import pandas as pd

from testbed.results.summary import LATENCIES, SEARCHED, STATISTICS

METRICS = (
    *SEARCHED.values(),
    "completed_share",
    *(f"{latency}.{statistic}" for latency in LATENCIES for statistic in STATISTICS),
    "output_tokens_per_s",
    "goodput.share",
    "goodput.per_s",
    "cache_hit_share",
    "cached_tokens",
    "output_tokens",
    "preemptions",
    "peak_blocks",
    "requests",
    "simulated_s",
)
_CONFIDENCE = 0.95


def as_cells(values: Sequence[Any]) -> list[Any]:
    """A varied key's values for one column: as they are if they are alike, or else as text."""
    kinds: list[set[type]] = [{int, float}, {bool}, {str}]
    if any(all(_base_type(value) in kind for value in values) for kind in kinds):
        return [_base_type(value)(value) for value in values]
    return [each if isinstance(each, str) else json.dumps(each, default=str) for each in values]


def _base_type(value: Any) -> type:
    return next((kind for kind in (bool, int, float, str) if isinstance(value, kind)), object)


def by_point(runs: pd.DataFrame, keys: Sequence[str]) -> pd.DataFrame:
    rows = []
    for _, group in runs.groupby("point"):
        errors = group["error"].dropna()
        row = {key: group[key].iloc[0] for key in keys}
        row |= {"seeds": len(group) - len(errors), "failed": len(errors)}
        for metric in (name for name in METRICS if name in runs):
            mean, half = _interval(group[metric].dropna().astype(float))
            row |= {metric: mean, f"{metric}_ci_low": mean - half, f"{metric}_ci_high": mean + half}
        if "at_bound" in runs:
            row["at_bound"] = bool(group["at_bound"].dropna().any())
        rows.append(row | {"error": errors.iloc[0] if len(errors) else None})
    return pd.DataFrame(rows)


def _interval(values: pd.Series) -> tuple[float, float]:
    if len(values) < 2:
        return values.mean(), math.nan
    return values.mean(), t_quantile(len(values) - 1) * values.sem()


@cache
def t_quantile(freedom: int) -> float:
    """Student's t for a two-sided interval. SciPy would be a large dependency for this alone."""
    low, high = 0.0, math.pi / 2
    for _ in range(60):  # bisects the angle in Abramowitz and Stegun 26.7.3 and 26.7.4
        angle = (low + high) / 2
        odd = freedom % 2
        series, term = 0.0, math.cos(angle) if odd else 1.0
        for power in range(odd, freedom - 1, 2):
            series += term
            term *= math.cos(angle) ** 2 * (power + 1) / (power + 2)
        inside = math.sin(angle) * series
        if ((angle + inside) * 2 / math.pi if odd else inside) < _CONFIDENCE:
            low = angle
        else:
            high = angle
    return math.sqrt(freedom) * math.tan(low)
