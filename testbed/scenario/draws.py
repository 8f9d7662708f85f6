"""Seeded arrival times and lengths for generated streams."""

from collections.abc import Iterator, Sequence
from itertools import count
from math import log, sqrt

import numpy as np
from numpy.random import RandomState
from numpy.typing import NDArray

from testbed.core.errors import InputError
from testbed.scenario import limits
from testbed.scenario.fields import to_ns
from testbed.scenario.length_schema import Distribution
from testbed.scenario.prompts import text_key
from testbed.scenario.workload_schema import Stream

CHUNK = 4096


def generator(*purpose: object) -> RandomState:
    """One generator for each quantity, so that changing the rate leaves the lengths as they were.

    NumPy keeps `RandomState`'s streams the same in all its versions, which `Generator`'s are not.
    """
    return RandomState(np.random.PCG64(text_key(repr(purpose))))


def arrivals_ns(stream: Stream, random: RandomState) -> Iterator[NDArray[np.int64]]:
    """Times after the stream's start, in chunks. The first request arrives at once."""
    assert stream.rate
    mean_ns = 1e9 * stream.burst / stream.rate
    end_ns = np.inf if stream.duration_ms is None else to_ns(stream.duration_ms)
    left = stream.count or limits.REQUESTS
    bursts = min(max(CHUNK // stream.burst, 1), left)
    clock = 0.0
    for chunk in count():
        if stream.arrival == "constant":
            times = (chunk * bursts + np.arange(bursts + 1)) * mean_ns
        else:
            variance = stream.cv * stream.cv
            # Rounded, so that a last-bit difference between two maths libraries cannot add up.
            gaps = np.rint(random.standard_gamma(1 / variance, bursts) * variance * mean_ns)
            times = np.cumsum(np.concatenate([[clock], gaps]))
        clock = times[-1]
        times = times[:-1][times[:-1] < end_ns][: -(-left // stream.burst)]
        if len(times) and times[-1] > limits.TIME_MS * 1e6:
            raise InputError(f"a stream lasts longer than the limit of {limits.TIME_MS:,} ms")
        size = min(len(times) * stream.burst, left)
        for first in range(0, size, CHUNK):
            which = np.arange(first, min(first + CHUNK, size)) // stream.burst
            yield np.rint(times[which]).astype(np.int64)
        left -= size
        if not left or clock >= end_ns:
            return


def unpaced(count: int | None) -> Iterator[NDArray[np.int64]]:
    """The same chunks for a closed loop, whose times are not known yet."""
    total = count or limits.REQUESTS
    return (np.zeros(min(CHUNK, total - first), np.int64) for first in range(0, total, CHUNK))


def weighted(weights: Sequence[float] | NDArray, size: int, random: RandomState) -> NDArray:
    """Indices, each as likely as its weight."""
    edges = np.cumsum(np.divide(weights, np.max(weights)))
    return np.searchsorted(edges[:-1], random.random_sample(size) * edges[-1], "right")


def lengths(spec: int | Distribution, size: int, random: RandomState) -> NDArray[np.int64]:
    if isinstance(spec, int):
        return np.full(size, spec)
    mean, std, most = spec.mean or 0.0, spec.std or 0.0, spec.max or limits.SEQUENCE_TOKENS
    drawn: NDArray
    if spec.kind == "uniform":
        drawn = random.randint(spec.min, most + 1, size, dtype=np.int64)
    elif spec.kind == "normal":
        drawn = random.normal(mean, std, size)
    elif spec.kind == "lognormal":
        variance = log(1 + (std / mean) ** 2)
        drawn = random.lognormal(log(mean) - variance / 2, sqrt(variance), size)
    elif spec.kind == "exponential":
        drawn = random.exponential(mean, size)
    elif spec.kind == "zipf":
        ranks = np.arange(1.0, most - spec.min + 2)
        drawn = spec.min + weighted(ranks ** -(spec.exponent or 1.0), size, random)
    else:
        values = np.array(spec.values)
        drawn = values[weighted(spec.weights or np.ones(len(values)), size, random)]
    return np.rint(np.clip(drawn, spec.min, most)).astype(np.int64)
