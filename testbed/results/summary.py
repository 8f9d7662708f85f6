"""Totals and latency statistics, gathered a batch of sequences at a time."""

from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import compress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from testbed.core.records import OUTCOMES, SequenceRecord, by_field

FORMAT_VERSION = 1
COMPLETED = ("length", "stop")
LATENCIES = ("ttft_ms", "tpot_ms", "e2e_ms")
LATENCY_NAMES = {
    "ttft_ms": "first token (TTFT)",
    "tpot_ms": "each later token (TPOT)",
    "itl_ms": "between chunks (ITL)",
    "e2e_ms": "end to end",
}
STATISTICS = ("mean", "p50", "p90", "p99")
SEARCHED = {"rate": "max_rate", "pool": "min_blocks", "replicas": "min_replicas"}  # added by sweeps
_NUMBERS = "arrival_ns", "first_token_ns", "finish_ns", "prompt_tokens", "cached_tokens", "sample"

Floats = NDArray[np.float64]


def latencies(arrival: Any, first_token: Any, finish: Any, output_tokens: Any) -> dict[str, Any]:
    """By sequence, in the unit of the times. One with fewer than two tokens has NaN for TPOT."""
    gaps = np.where(output_tokens > 1, output_tokens - 1, np.nan)
    times = (first_token - arrival, (finish - first_token) / gaps, finish - arrival)
    return dict(zip(LATENCIES, times, strict=True))


def completed_latencies(requests: Any) -> Any:
    """The rows of a table of requests that completed, with a column for each of `LATENCIES`."""
    done = requests[requests["outcome"].isin(COMPLETED)]
    columns = ("arrival_ms", "first_token_ms", "finish_ms", "output_tokens")
    return done.assign(**latencies(*(done[name] for name in columns)))


def statistics(values: Floats) -> dict[str, float | None]:
    """Percentiles interpolate linearly. Without values, every statistic is None."""
    values = np.sort(values[~np.isnan(values)])  # so that the mean does not depend on the order
    if not len(values):
        return dict.fromkeys(STATISTICS)
    figures = [float(values.mean()), *np.percentile(values, [50, 90, 99]).tolist()]
    return dict(zip(STATISTICS, figures, strict=True))


def _counted_statistics(ns: NDArray[np.int64], counts: NDArray[np.int64]) -> dict[str, float]:
    """`statistics` in milliseconds, of sorted values that each stand for `counts` of them."""
    ends = np.cumsum(counts)
    ranks = np.array([0.5, 0.9, 0.99]) * (ends[-1] - 1)
    low, high = (ns[np.searchsorted(ends, f(ranks), "right")] / 1e6 for f in (np.floor, np.ceil))
    whole_ms, rest_ns = np.divmod(ns, 10**6)  # sums of integers do not depend on their order
    mean = (int(whole_ms @ counts) + int(rest_ns @ counts) / 1e6) / int(ends[-1])
    return dict(zip(STATISTICS, [mean, *(low + (high - low) * (ranks % 1)).tolist()], strict=True))


def flatten(summary: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """The summary by dotted keys, such as `ttft_ms.p99`."""
    flat: dict[str, Any] = {}
    for key, value in summary.items():
        name = f"{prefix}{key}"
        flat |= flatten(value, f"{name}.") if isinstance(value, Mapping) else {name: value}
    return flat


class Tally:
    def __init__(self) -> None:
        self._outcomes = Counter(dict.fromkeys(OUTCOMES, 0))
        self.longest_sequence = 0  # of those that were served
        self._reasons: dict[str, str] = {}
        self._totals = dict.fromkeys(
            ("requests", "prompt_tokens", "cached_tokens", "output_tokens"), 0
        )
        self._latencies: dict[str, list[Floats]] = {name: [np.empty(0)] for name in LATENCIES}
        self._gaps = [np.empty((0, 2), np.int64)]
        self._cached: Counter[str] = Counter()  # by tier, if there are tiers

    def add_gaps(self, gaps: NDArray[np.int64]) -> None:
        """Rows of (nanoseconds, count). They lie between chunks with tokens, in one attempt."""
        values, places = np.unique(gaps[:, 0], return_inverse=True)
        self._gaps.append(np.stack([values, np.bincount(places, gaps[:, 1]).astype(np.int64)], 1))

    def add(self, records: Sequence[SequenceRecord]) -> None:
        fields = by_field(records)
        arrival, first_token, finish, prompt, cached, sample = (
            np.array(fields[name], np.int64) for name in _NUMBERS
        )
        output = np.fromiter(map(len, fields["tokens"]), np.int64)
        self._outcomes.update(fields["outcome"])
        first = sample == 0  # samples share a prompt
        self._totals["requests"] += int(first.sum())
        self._totals["prompt_tokens"] += int(prompt[first].sum())
        self._totals["cached_tokens"] += int(cached[first].sum())
        self._totals["output_tokens"] += int(output.sum())
        for extra in filter(None, compress(fields["extra"], first)):
            self._cached.update(extra.get("cached_tokens_by_tier", ()))
        served = first_token >= 0
        self.longest_sequence = int((prompt + output)[served].max(initial=self.longest_sequence))
        done = np.fromiter(map(COMPLETED.__contains__, fields["outcome"]), bool)
        for each in compress(records, ~done):
            self._reasons.setdefault(each.outcome, f"{each.id}: {each.reason}")
        waited = np.where(served, first_token - arrival, np.nan)
        columns = np.array([waited, finish - arrival, output], np.float64)[:, done]
        for name, nanoseconds in latencies(0, *columns).items():
            self._latencies[name].append(nanoseconds / 1e6)

    def summary(self, seconds: float, goodput: Mapping[str, float] | None) -> dict[str, Any]:
        times = {name: np.concatenate(parts) for name, parts in self._latencies.items()}
        sequences, completed = self._outcomes.total(), len(times["e2e_ms"])

        def share(part: float, whole: float) -> float | None:
            return part / whole if whole else None

        summary: dict[str, Any] = {
            **self._totals,
            "cached_tokens_by_tier": dict(self._cached)
            or {"device": self._totals["cached_tokens"]},
            "sequences": sequences,
            "outcomes": dict(self._outcomes),
            "completed_share": share(completed, sequences),
            "cache_hit_share": share(self._totals["cached_tokens"], self._totals["prompt_tokens"]),
            "output_tokens_per_s": share(self._totals["output_tokens"], seconds),
            **{name: statistics(values) for name, values in times.items()},
        }
        if len(gaps := np.concatenate(self._gaps)):
            summary["itl_ms"] = _counted_statistics(*gaps[np.argsort(gaps[:, 0])].T)
        if goodput is not None:
            missed = np.zeros(completed, bool)
            for name, limit in goodput.items():
                missed |= times[name] > limit
            met = completed - int(missed.sum())
            summary["goodput"] = {
                "limits": dict(goodput),
                "met": met,
                "missed": sequences - met,
                "share": share(met, sequences),
                "per_s": share(met, seconds),
            }
        return summary

    def notes(self) -> list[str]:
        return [
            f"{self._outcomes[outcome]:,} of {self._outcomes.total():,} sequences ended as "
            f"{outcome} and are left out of the latencies (the first was {reason})"
            for outcome, reason in sorted(self._reasons.items())
        ]


def trace_notes(report: Mapping[str, Any]) -> list[str]:
    wording = {
        "skipped_no_output": "skipped for having no output tokens, as failed requests do",
        "skipped_no_prompt": "skipped for having no prompt tokens",
        "beyond_limit": "beyond `limit`",
        "out_of_order": "earlier than the row above, and sorted by time",
        "without_hashes": "without prefix hashes, so their prompts share nothing",
    }
    return [f"trace rows {words}: {report[key]:,}" for key, words in wording.items() if report[key]]
