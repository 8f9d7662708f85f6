"""Notices a router that leaves some replicas idle while requests queue on others."""

from collections import defaultdict

import numpy as np
from numpy.typing import NDArray

from testbed.core.records import STEP_COLUMNS

_START, _END, _WAITING = map(STEP_COLUMNS.index, ("start_ns", "end_ns", "waiting"))
_WORTH_A_NOTE = 0.1  # of the run's time

Stretches = NDArray[np.int64]  # a row of start and end for each


class Balance:
    """Keeps the stretches in which each replica worked, and those in which it had a queue."""

    def __init__(self, replicas: int) -> None:
        self._replicas = replicas
        self._stretches: dict[str, list[Stretches]] = defaultdict(list)

    def add_steps(self, replica: int, steps: NDArray[np.int64]) -> None:
        if replica < self._replicas > 1:
            times = steps[:, [_START, _END]]
            self._stretches["busy"].append(_joined(times))
            self._stretches["queueing"].append(_joined(times[steps[:, _WAITING] > 0]))

    def notes(self, router: str) -> list[str]:
        if not self._stretches:
            return []
        busy, queueing = (np.concatenate(self._stretches[name]) for name in ("busy", "queueing"))
        times = np.unique(np.concatenate([busy, queueing]))
        uneven = (_open_at(times, busy) < self._replicas) & (_open_at(times, queueing) > 0)
        share = np.diff(times)[uneven[:-1]].sum() / (times[-1] - times[0])
        if share < _WORTH_A_NOTE:
            return []
        advice = (
            "" if router in ("cache_aware", "least_loaded") else "; cache_aware weighs the load"
        )
        return [
            f"for {share:.0%} of the run, the router {router} left a replica idle while requests "
            f"queued on another{advice}"
        ]


def _joined(times: Stretches) -> Stretches:
    """Steps that follow one another without a gap become one stretch."""
    gaps = np.flatnonzero(times[1:, 0] != times[:-1, 1])
    starts, ends = (
        np.append(times[:1, 0], times[gaps + 1, 0]),
        np.append(times[gaps, 1], times[-1:, 1]),
    )
    return np.stack([starts, ends], axis=1)


def _open_at(times: NDArray[np.int64], stretches: Stretches) -> NDArray[np.intp]:
    begun, ended = (np.searchsorted(np.sort(edges), times, "right") for edges in stretches.T)
    return begun - ended
