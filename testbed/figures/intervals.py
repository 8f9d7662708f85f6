"""Step records, reduced to a fixed number of intervals so that any run draws alike."""

from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from testbed.results.run import Run

Floats = NDArray[np.float64]

_INTERVALS = 200


def duration_ms(run: Run) -> float:
    ends = run.steps["time_ms"] + run.steps["duration_ms"]
    return float(np.max(ends.to_numpy(), initial=run.summary["simulated_s"] * 1e3)) or 1.0


class Intervals:
    """Equal intervals from 0 to `end_ms`. What is asked of them is summed over the replicas."""

    def __init__(self, steps: pd.DataFrame, end_ms: float) -> None:
        self.edges = np.linspace(0, end_ms, _INTERVALS + 1)
        self.width_ms = end_ms / _INTERVALS
        self.steps = steps.sort_values(["replica", "step"], ignore_index=True)
        self.opens = self.steps["replica"].diff().ne(0).to_numpy()  # a replica's first step
        self._starts = self.steps["time_ms"].to_numpy()
        # Times are whole nanoseconds, and rounding must not open a gap between two steps.
        self._ends = np.round((self._starts + self.steps["duration_ms"].to_numpy()) * 1e6) / 1e6
        times = np.concatenate([[0.0], self._starts, self._ends, [end_ms]])
        self._times, self._place = np.unique(times, return_inverse=True)

    def level(self, busy: Any, idle: Any = None) -> tuple[Floats, Floats]:
        """The mean and the peak of what is `busy[i]` during step i, and `idle[i]` after it."""
        busy = np.asarray(busy, np.float64)
        idle = np.zeros_like(busy) if idle is None else np.asarray(idle, np.float64)
        before = np.where(self.opens, 0, np.roll(idle, 1))
        changes = np.concatenate([[0], busy - before, idle - busy, [0]])
        levels = np.bincount(self._place, changes).cumsum()  # from each time to the next
        area = np.concatenate([[0], (levels[:-1] * np.diff(self._times)).cumsum()])
        mean = np.diff(np.interp(self.edges, self._times, area)) / self.width_ms
        peak = levels[np.searchsorted(self._times, self.edges[:-1], "right") - 1]
        np.maximum.at(peak, self._interval(self._times), levels)
        return np.maximum(mean, 0), peak

    def per_second(self, counts: Any) -> Floats:
        """A step's count is spread over its duration."""
        seconds = (self._ends - self._starts) / 1e3
        spread = np.divide(np.asarray(counts), seconds, np.zeros(len(seconds)), where=seconds > 0)
        instant = self.total(np.where(seconds > 0, 0, counts))
        return self.level(spread)[0] + instant * 1e3 / self.width_ms

    def total(self, counts: Any) -> Floats:
        """Over the steps that start in each interval."""
        return np.bincount(self._interval(self._starts), counts, _INTERVALS).astype(np.float64)

    def per_step(self, values: Any) -> tuple[Floats, Floats]:
        """The mean and the peak over the steps that run in each interval; NaN where none does."""
        values = np.asarray(values, np.float64)
        first, last = self._interval(self._starts), self._interval(self._ends - 1e-7)
        lengths = np.maximum(last - first, 0) + 1
        rows = np.repeat(np.arange(len(values)), lengths)
        within = np.arange(len(rows)) - np.repeat(lengths.cumsum() - lengths, lengths)
        found = pd.Series(values[rows]).groupby(first[rows] + within).agg(["mean", "max"])
        found = found.reindex(range(_INTERVALS))
        return found["mean"].to_numpy(), found["max"].to_numpy()

    def _interval(self, times: Floats) -> NDArray[np.int64]:
        return np.clip((times / self.width_ms).astype(np.int64), 0, _INTERVALS - 1)
