"""Carries out a step's output tasks: serially, on threads, or in a seeded interleaving."""

import random
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any

from testbed.core.plan import Lane
from testbed.core.step import ModelRunner

# Handles one item through a worker's lane, and yields wherever another worker could get ahead.
Task = Callable[[Lane | None, Any], Iterator[None]]
Failures = dict[Any, Exception]


class DispatchError(Exception):
    """Some items failed. Every other item is done, and no worker is still at work."""

    def __init__(self, failures: Failures) -> None:
        super().__init__(f"{len(failures)} output tasks failed")
        self.failures = failures


class Dispatcher:
    """Worker w takes every `workers`-th item from the w-th on. Items share no state."""

    def __init__(self, workers: int = 0, interleave_seed: int | None = None) -> None:
        self.workers = workers
        self._random = None if interleave_seed is None else random.Random(interleave_seed)
        self._threads: ThreadPoolExecutor | None = None
        self._lanes: dict[ModelRunner, list[Lane]] = {}

    def run(self, task: Task, items: Sequence[Any], runner: ModelRunner | None) -> None:
        failures: Failures = {}
        if not self.workers:
            _exhaust(self.work(task, None, items, failures))
        else:
            count = min(self.workers, len(items))
            lanes = self._lanes_of(runner, count) if runner else [None] * count
            workers = [self.work(task, lanes[w], items[w::count], failures) for w in range(count)]
            self.drain(workers, failures)
        if failures:
            raise DispatchError(failures)

    def _lanes_of(self, runner: ModelRunner, count: int) -> Sequence[Lane | None]:
        lanes = self._lanes.setdefault(runner, [])
        lanes += [runner.lane() for _ in range(count - len(lanes))]
        return lanes

    def work(
        self, task: Task, lane: Lane | None, items: Sequence[Any], failures: Failures
    ) -> Iterator[None]:
        """One worker's share. A failure costs only its own item."""
        for item in items:
            try:
                yield from task(lane, item)
            except Exception as error:
                failures[item] = error
                yield

    def drain(self, workers: list[Iterator[None]], failures: Failures) -> None:
        """Run every worker to its end, whatever `failures` comes to hold."""
        if self._random:
            while workers:
                self.step_one(workers)
            return
        if self._threads is None:
            self._threads = ThreadPoolExecutor(self.workers, "dispatch")
        futures = [self._threads.submit(_exhaust, worker) for worker in workers]
        wait(futures)
        for future in futures:
            future.result()

    def step_one(self, workers: list[Iterator[None]]) -> None:
        """Let a random worker take a step, and take it off the list if it is done."""
        at = self._random.randrange(len(workers)) if self._random else 0
        try:
            next(workers[at])
        except StopIteration:
            del workers[at]

    def close(self) -> None:
        if self._threads:
            self._threads.shutdown()
            self._threads = None
        while self._lanes:
            for lane in self._lanes.popitem()[1]:
                lane.close()


def _exhaust(steps: Iterator[None]) -> None:
    for _ in steps:
        pass
