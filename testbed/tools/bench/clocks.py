"""Timing a step on the CPU, in torch's CUDA graphs or in CuPy's."""

import contextlib
import functools
import importlib
import itertools
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from testbed.backends import cpu_sampling
from testbed.core.host import processor_name
from testbed.core.sampling import Array
from testbed.sampling.arrays import HOST, to_numpy

Step = Callable[[Array], object]

_REPLAYS, _WALK_MS, _STEPS = 7, 20, 16
_CPU_BUDGET_S = 0.25


class Timing(NamedTuple):
    rounds_us: list[float]
    host_us: float  # to enqueue one step on a GPU
    captured: bool


@functools.cache
def clock_for(library: str, device: int) -> "CpuClock | GpuClock":
    return CpuClock() if device == HOST else GpuClock(library)


class CpuClock:
    """A round for each call: wall time, or on one thread CPU time, which a busy host spares."""

    kind = "cpu" if cpu_sampling.THREADS == 1 else "wall"

    def name(self) -> str:
        return f"{processor_name()}, {cpu_sampling.THREADS} thread{'s' * (self.kind == 'wall')}"

    def copy(self, logits: Array) -> Array:
        return logits.clone() if hasattr(logits, "clone") else logits.copy()

    def time(self, step: Step, inputs: list[Array], before: Step = id) -> Timing:
        times: list[float] = []
        now, began = (
            time.process_time if self.kind == "cpu" else time.perf_counter,
            time.monotonic(),
        )
        while not times or time.monotonic() - began < _CPU_BUDGET_S * (8 if len(times) < 3 else 1):
            before(logits := inputs[len(times) % len(inputs)])
            started = now()
            step(logits)
            times.append(now() - started)
        return Timing([each * 1e6 for each in times], np.nan, False)

    def time_after_writing(self, step: Step, source: Array) -> Timing:
        return self.time(
            step, [self.copy(source)], lambda x: np.copyto(to_numpy(x), to_numpy(source))
        )

    def read_us(self, inputs: list[np.ndarray]) -> float:
        """NumPy's maximum over the same bytes, on one thread or on all, whichever is faster."""

        def read(logits: np.ndarray, threads: int) -> None:
            mine, *others = np.array_split(logits.reshape(-1).view(np.int16), threads)
            helpers = [cpu_sampling.workers().submit(part.max, initial=0) for part in others]
            mine.max()
            for helper in helpers:
                helper.result()

        reads = (functools.partial(read, threads=n) for n in {1, cpu_sampling.THREADS})
        return min(statistics.median(self.time(each, inputs).rounds_us) for each in reads)


class GpuClock:
    """Device time, with a round for each replay of a graph of calls.

    An ordinary kernel runs before each call, so that no call can start while the last one ends.
    A graph of those kernels alone is timed too, and its time is subtracted.
    """

    kind = "device"

    def __init__(self, library: str) -> None:
        self.library = importlib.import_module(library)
        self._is_torch = library == "torch"

    def name(self) -> str:
        cuda = self.library.cuda
        if self._is_torch:
            return str(cuda.get_device_name())
        return str(cuda.runtime.getDeviceProperties(0)["name"].decode())

    def copy(self, logits: Array) -> Array:
        return logits.clone() if self._is_torch else logits.copy()

    def time_after_writing(self, step: Step, source: Array) -> Timing:
        bits = self.library.int16

        def write(logits: Array) -> None:
            self.library.multiply(source.view(bits), 1, out=logits.view(bits))

        return self.time(step, [self.copy(source)] * _STEPS, write)

    def time(self, step: Step, inputs: list[Array], before: Step | None = None) -> Timing:
        def walk(*steps: Step) -> None:
            for logits in inputs:
                for each in steps:
                    each(logits)

        before, enqueues = before or self._tiny_kernel, []
        self._synchronize()
        # Torch's is new each time, since a failed capture can spoil it.
        stream = self.library.cuda.Stream() if self._is_torch else self._cupy_stream
        with contextlib.nullcontext() if self._is_torch else stream:
            before(inputs[0])
            step(inputs[0])
            before(inputs[0])
            once_ms = self._elapsed_ms(lambda: step(inputs[0]), 1)[0]
            # A slow sampler gains nothing from L2, and would take minutes over all the inputs.
            inputs = inputs[: max(2, int(_WALK_MS / once_ms))]
            for logits in (inputs * 11)[: 21 if once_ms < 1 else 1]:  # they fit the launch queue
                before(logits)
                started = time.perf_counter()
                step(logits)
                enqueues.append(time.perf_counter() - started)
            self._synchronize()
            alone = self._capture(lambda: walk(before), stream)
            alone_ms = statistics.median(self._elapsed_ms(alone, 1 + _REPLAYS)[1:])
            try:
                replay, captured = self._capture(lambda: walk(before, step), stream), True
            except RuntimeError:  # it waits for the GPU, which a graph cannot
                replay, captured = functools.partial(walk, before, step), False
            rounds = self._elapsed_ms(replay, 1 + _REPLAYS)[1:]
        rounds = [(each - alone_ms) * 1e3 / len(inputs) for each in rounds]
        return Timing(rounds, statistics.median(enqueues) * 1e6, captured)

    def read_us(self, inputs: list[Array]) -> float:
        return float(inputs[0].nbytes / self._bytes_per_us)

    @functools.cached_property
    def _bytes_per_us(self) -> float:
        """The speed of a plain sum over 1 GiB."""
        ones = self._ones(1 << 28)
        timing = self.time(lambda x: x.sum(), [ones, ones])
        return float(ones.nbytes / statistics.median(timing.rounds_us))

    def _ones(self, size: int) -> Array:
        place = {"device": "cuda"} if self._is_torch else {}
        return self.library.ones(size, dtype=self.library.float32, **place)

    @functools.cached_property
    def _tiny_kernel(self) -> Step:
        one = self._ones(1)
        return lambda _: self.library.multiply(one, 1, out=one)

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

    def _elapsed_ms(self, enqueue: Callable[[], object], rounds: int) -> list[float]:
        """All rounds are queued at once, so that after the first the GPU never waits for us."""
        cuda, options = self.library.cuda, {"enable_timing": True} if self._is_torch else {}
        events = [cuda.Event(**options) for _ in range(rounds + 1)]
        events[0].record()
        for event in events[1:]:
            enqueue()
            event.record()
        events[-1].synchronize()
        between = cuda.Event.elapsed_time if self._is_torch else cuda.get_elapsed_time
        return [float(between(*pair)) for pair in itertools.pairwise(events)]
