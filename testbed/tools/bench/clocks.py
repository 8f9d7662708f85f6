"""Timing a step on the CPU, in torch's CUDA graphs or in CuPy's."""

import contextlib
import functools
import importlib
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from testbed.backends import cpu_sampling
from testbed.core.host import processor_name
from testbed.core.sampling import Array

Step = Callable[[Array], object]

_REPLAYS, _WALK_MS = 5, 20
_CPU_BUDGET_S = 0.25


class Timing(NamedTuple):
    us: float
    host_us: float  # to enqueue one step on a GPU
    captured: bool


class CpuClock:
    """Wall time: the median step, over inputs that are too many for the caches."""

    def name(self) -> str:
        return f"{processor_name()}, {cpu_sampling.THREADS} threads"

    def time(self, step: Step, inputs: list[Array]) -> Timing:
        times: list[float] = []
        while sum(times) < _CPU_BUDGET_S * (4 if len(times) < 3 else 1):
            logits, started = inputs[len(times) % len(inputs)], time.perf_counter()
            step(logits)
            times.append(time.perf_counter() - started)
        return Timing(statistics.median(times) * 1e6, np.nan, False)

    def read_us(self, inputs: list[np.ndarray]) -> float:
        """NumPy's maximum over the same bytes, on one thread or on all, whichever is faster."""

        def read(logits: np.ndarray, threads: int) -> None:
            mine, *others = np.array_split(logits.reshape(-1).view(np.int16), threads)
            helpers = [cpu_sampling.workers().submit(part.max, initial=0) for part in others]
            mine.max()
            for helper in helpers:
                helper.result()

        counts = {1, cpu_sampling.THREADS}
        return min(self.time(functools.partial(read, threads=n), inputs).us for n in counts)


class GpuClock:
    """Device time: the median replay of a graph that walks over inputs too many for L2."""

    def __init__(self, library: str) -> None:
        self.library = importlib.import_module(library)
        self._is_torch = library == "torch"

    def name(self) -> str:
        cuda = self.library.cuda
        if self._is_torch:
            return str(cuda.get_device_name())
        return str(cuda.runtime.getDeviceProperties(0)["name"].decode())

    def time(self, step: Step, inputs: list[Array]) -> Timing:
        def walk() -> None:
            for logits in inputs:
                step(logits)

        cuda, enqueues = self.library.cuda, []
        self._synchronize()
        stream = cuda.Stream() if self._is_torch else self._cupy_stream
        with contextlib.nullcontext() if self._is_torch else stream:
            for i in range(21):  # few enough never to wait for a full launch queue
                started = time.perf_counter()
                step(inputs[i % len(inputs)])
                enqueues.append(time.perf_counter() - started)
            self._synchronize()
            # A slow sampler gains nothing from L2, and would take minutes over all the inputs.
            once_ms = self._elapsed_ms(lambda: step(inputs[0]))
            inputs = inputs[: max(2, int(_WALK_MS / once_ms))]
            try:
                replay = self._capture(walk, stream)
            except RuntimeError:  # it waits for the GPU, which a graph cannot
                replay = walk
            times = [self._elapsed_ms(replay) for _ in range(1 + _REPLAYS)][1:]
        us = statistics.median(times) * 1e3 / len(inputs)
        return Timing(us, statistics.median(enqueues) * 1e6, replay is not walk)

    def read_us(self, inputs: list[Array]) -> float:
        return float(inputs[0].nbytes / self._bytes_per_us)

    @functools.cached_property
    def _bytes_per_us(self) -> float:
        """The speed of a plain sum over 1 GiB."""
        place = {"device": "cuda"} if self._is_torch else {}
        ones = self.library.ones(1 << 28, dtype=self.library.float32, **place)
        return float(ones.nbytes / self.time(lambda x: x.sum(), [ones, ones]).us)

    @functools.cached_property
    def _cupy_stream(self) -> Any:
        return self.library.cuda.Stream(non_blocking=True)

    def _synchronize(self) -> None:
        (self.library.cuda if self._is_torch else self.library.cuda.Device()).synchronize()

    def _capture(self, walk: Callable[[], None], stream: Any) -> Callable[[], None]:
        if self._is_torch:
            graph = self.library.cuda.CUDAGraph()
            # The outer context restores the stream if the capture fails.
            with self.library.cuda.stream(stream), self.library.cuda.graph(graph, stream=stream):
                walk()
            return graph.replay
        stream.begin_capture()
        try:
            walk()
        finally:
            graph = stream.end_capture()
        return graph.launch

    def _elapsed_ms(self, enqueue: Callable[[], object]) -> float:
        cuda = self.library.cuda
        start, end = (
            cuda.Event(enable_timing=True) if self._is_torch else cuda.Event() for _ in "se"
        )
        start.record()
        enqueue()
        end.record()
        end.synchronize()
        return float(
            start.elapsed_time(end) if self._is_torch else cuda.get_elapsed_time(start, end)
        )
