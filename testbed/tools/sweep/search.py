"""Bisects for the highest request rate, the smallest pool or the fewest replicas within limits."""

import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from testbed.core.errors import InputError
from testbed.results.display import figure
from testbed.results.expect import unmet_in_summary
from testbed.results.run import Run
from testbed.results.summary import SEARCHED, flatten
from testbed.scenario import limits as bounds
from testbed.scenario.schema import Scenario
from testbed.tools.sweep.reasons import Miss, Simulate, why_missed
from testbed.traces.formats import read_trace

_RATE_PRECISION = 1.01
_RATE_REACH = 1024  # times the scenario's own rate, either way
_MOST_REPLICAS = 256  # unless `between` says otherwise
_LIMIT = re.compile(r"\s*([\w.]+)\s*(<=|>=|=|<|>)\s*(\S+)\s*")
_FAILURES = ("rejected", "error", "timeout")

Summary = dict[str, Any]
Overrides = Callable[[float], dict[str, Any]]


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
        if kind not in SEARCHED or not limits:
            raise InputError(
                "a search needs `search` to be rate, pool or replicas, "
                "and a limit such as ttft_ms.p99=200"
            )
        if between and not (len(between) == 2 and 0 < between[0] < between[1] < math.inf):
            raise InputError(f"between should be two rising positive numbers, not {between}")
        return cls(str(kind), _parse_limits(limits), (between[0], between[1]) if between else None)

    def run(self, scenario: Scenario, simulate: Callable[..., Run]) -> Summary:
        """The summary at the value that was found. `simulate` takes overrides and `keep_tables`."""
        start, easiest, hardest, overrides = self._range(scenario)
        low, high = sorted((easiest, hardest))

        passed: tuple[float, Summary] | None = None
        failed: float | None = None
        value: float | None = min(max(start, low), high)
        while value is not None:
            run = simulate(overrides(value), keep_tables=value == easiest)
            if misses := self._misses(run.summary):
                if value == easiest:
                    raise NothingMeetsLimitsError(self._verdict(value, misses[0], run, simulate))
                failed = value
            else:
                passed = value, run.summary
            if passed and failed is not None:
                value = self._halfway(passed[0], failed)
            else:
                value = self._toward(value, hardest if passed else easiest)
        assert passed is not None
        return {SEARCHED[self.kind]: passed[0], "at_bound": failed is None, **passed[1]}

    def _range(self, scenario: Scenario) -> tuple[float, float, float, Overrides]:
        """The scenario's own value, the easiest and the hardest, and how to set a value."""
        if self.kind == "rate":
            start, overrides = _rate_scale(scenario)
            slowest, fastest = self.between or (start / _RATE_REACH, start * _RATE_REACH)
            return start, slowest, fastest, overrides
        blocks, replicas = scenario.pool.num_blocks, scenario.replicas
        room = bounds.most_blocks(scenario.pool.block_size)
        if self.kind == "pool":
            key, start = "pool.num_blocks", blocks
            most = min(64 * blocks, room // (replicas.count + replicas.prefill))
        else:
            key, start = "replicas.count", replicas.count
            most = min(max(_MOST_REPLICAS, start), room // blocks - replicas.prefill)
        least, most = map(math.ceil, self.between or (1, most))
        return start, most, least, lambda value: {key: value}

    def _verdict(self, value: float, miss: Miss, run: Run, simulate: Simulate) -> str:
        what, where = {
            "rate": ("rate", f"at rate {value:g}"),
            "pool": ("pool size", f"with {value:,} blocks"),
            "replicas": ("number of replicas", f"with {value:,}"),
        }[self.kind]
        found = "undefined" if miss.value is None else figure(miss.value)
        return (
            f"no {what} meets the limit of {miss.limit:,g}: even {where}, {miss.key} is {found}"
            f"{why_missed(miss, run, simulate)}"
        )

    def _misses(self, summary: Summary) -> list[Miss]:
        """Latencies leave out what failed, so dropping requests must not count as meeting them."""
        judged = any(key.startswith(("goodput.", "outcomes.", "completed_")) for key in self.limits)
        none_fail = {} if judged else {f"outcomes.{name}": {"max": 0.0} for name in _FAILURES}
        return [
            Miss(key, flatten(summary).get(key, 0), limit)
            for key, sides in (none_fail | self.limits).items()
            for side, limit in sides.items()
            if any(unmet_in_summary(summary, {key: {side: limit}}))
        ]

    def _toward(self, value: float, bound: float) -> float | None:
        if value == bound:
            return None
        half = value / 2 if self.kind == "rate" else value // 2
        return min(2 * value, bound) if bound > value else max(half, bound)

    def _halfway(self, a: float, b: float) -> float | None:
        if self.kind != "rate":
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


def _rate_scale(scenario: Scenario) -> tuple[float, Overrides]:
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
