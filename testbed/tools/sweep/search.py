"""Bisects for the highest request rate, or the smallest pool, that keeps within limits."""

import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from testbed.core.errors import InputError
from testbed.results.expect import unmet_in_summary
from testbed.scenario import limits as bounds
from testbed.scenario.schema import Scenario
from testbed.traces.formats import read_trace

RESULT_NAMES = {"rate": "max_rate", "pool": "min_blocks"}

_RATE_PRECISION = 1.01
_RATE_REACH = 1024  # times the scenario's own rate, either way
_LIMIT = re.compile(r"\s*([\w.]+)\s*(<=|>=|=|<|>)\s*(\S+)\s*")
_FAILURES = ("rejected", "error", "timeout")

Summary = dict[str, Any]


@dataclass(frozen=True)
class Search:
    kind: str
    limits: dict[str, dict[str, float]]
    between: tuple[float, float] | None

    @classmethod
    def of(
        cls,
        kind: str | None,
        limits: Mapping[str, Any] | Iterable[str] | None,
        between: Sequence[float] | None,
    ) -> "Search | None":
        if kind is None and not limits and not between:
            return None
        if kind not in RESULT_NAMES or not limits:
            raise InputError(
                "a search needs `search` to be rate or pool, and a limit such as ttft_ms.p99=200"
            )
        if between and not (len(between) == 2 and 0 < between[0] < between[1] < math.inf):
            raise InputError(f"between should be two rising positive numbers, not {between}")
        return cls(str(kind), _parse_limits(limits), (between[0], between[1]) if between else None)

    def run(self, scenario: Scenario, simulate: Callable[[dict[str, Any]], Summary]) -> Summary:
        """The summary at the value that was found. `simulate` takes overrides."""
        if self.kind == "rate":
            start, overrides = _rate_scale(scenario)
            easiest, hardest = self.between or (start / _RATE_REACH, start * _RATE_REACH)
        else:
            most = bounds.most_blocks(scenario.pool.block_size)
            start, overrides = scenario.pool.num_blocks, lambda blocks: {"pool.num_blocks": blocks}
            hardest, easiest = map(math.ceil, self.between or (1, min(64 * start, most)))
        low, high = sorted((easiest, hardest))

        passed: tuple[float, Summary] | None = None
        failed: float | None = None
        value: float | None = min(max(start, low), high)
        while value is not None:
            summary = simulate(overrides(value))
            if misses := self._misses(summary):
                if value == easiest:
                    raise NothingMeetsLimitsError(f"even at {self.kind} {value:g}, {misses[0]}")
                failed = value
            else:
                passed = value, summary
            if passed and failed is not None:
                value = self._halfway(passed[0], failed)
            else:
                value = self._toward(value, hardest if passed else easiest)
        assert passed is not None
        return {RESULT_NAMES[self.kind]: passed[0], "at_bound": failed is None, **passed[1]}

    def _misses(self, summary: Summary) -> list[str]:
        """Latencies leave out what failed, so dropping requests must not count as meeting them."""
        judged = any(key.startswith(("goodput.", "outcomes.", "completed_")) for key in self.limits)
        none_fail = {} if judged else {f"outcomes.{outcome}": 0 for outcome in _FAILURES}
        return list(unmet_in_summary(summary, {**none_fail, **self.limits}))

    def _toward(self, value: float, bound: float) -> float | None:
        if value == bound:
            return None
        half = value / 2 if self.kind == "rate" else value // 2
        return min(2 * value, bound) if bound > value else max(half, bound)

    def _halfway(self, a: float, b: float) -> float | None:
        if self.kind == "pool":
            return (a + b) // 2 if abs(a - b) > 1 else None
        return math.sqrt(a * b) if max(a, b) / min(a, b) > _RATE_PRECISION else None


class NothingMeetsLimitsError(Exception):
    """Not even the easiest value in the range does."""


def _parse_limits(limits: Mapping[str, Any] | Iterable[str]) -> dict[str, dict[str, float]]:
    parsed: dict[str, dict[str, float]] = {}
    if isinstance(limits, Mapping):
        sides = {key: x if isinstance(x, Mapping) else {"max": x} for key, x in limits.items()}
        signs = {"min": ">=", "max": "<="}
        limits = [f"{key}{signs.get(s, s)}{x}" for key in sides for s, x in sides[key].items()]
    for text in [limits] if isinstance(limits, str) else limits:
        try:
            key, sign, number = _LIMIT.findall(text)[0]
            parsed.setdefault(key, {})["min" if ">" in sign else "max"] = float(number)
        except (IndexError, ValueError):
            raise InputError(
                f"the limit {text!r} should look like ttft_ms.p99=200 or goodput.share>=0.9"
            ) from None
    return parsed


def _rate_scale(scenario: Scenario) -> tuple[float, Callable[[float], dict[str, Any]]]:
    """The scenario's requests a second, and the overrides that scale all its sources to a rate."""
    workload = scenario.workload
    sources: dict[str, Any] = {f"streams.{at}": each for at, each in enumerate(workload.streams)}
    sources["trace"] = workload.trace
    own = {f"workload.{key}.rate": each.rate for key, each in sources.items() if each and each.rate}
    total = sum(own.values())
    if workload.trace and not workload.trace.paced:
        arrivals = read_trace(workload.trace).arrival_ns
        own["workload.trace.speed"] = workload.trace.speed
        total += (len(arrivals) - 1) * 1e9 / int(arrivals[-1]) if arrivals[-1] else 0
    if not total:
        raise InputError("a search for the rate needs a `rate`, or a trace that spans some time")
    return total, lambda rate: {key: value * rate / total for key, value in own.items()}
