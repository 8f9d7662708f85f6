"""Runs independent tasks in local processes or on a Dask cluster, and survives lost workers."""

from collections.abc import Callable, Generator, Iterable
from contextlib import ExitStack
from itertools import islice
from typing import Any

from testbed.tools.executor.attempt import Failure
from testbed.tools.executor.cluster import Cluster
from testbed.tools.executor.processes import Processes

__all__ = ["Failure", "run_tasks"]


def run_tasks(
    function: Callable[..., Any],
    tasks: Iterable[Any],
    *shared: Any,
    workers: int | None = None,
    scheduler: str | None = None,
) -> Generator[tuple[Any, Any], None, None]:
    """Yield each task with `function(task, *shared)` or a `Failure`, as they finish.

    `function` must be importable, and `shared` is sent once to each worker. Tasks are drawn only
    as workers need them. Closing the generator, as `contextlib.closing` does, stops them all.
    """
    with ExitStack() as stack:
        if scheduler is None:
            pool: Processes | Cluster = Processes(stack, function, shared, workers)
        else:
            pool = Cluster(stack, function, shared, scheduler)
        waiting = iter(tasks)
        running: dict[Any, Any] = {}
        while True:
            for task in islice(waiting, max(pool.capacity() - len(running), 0)):
                running[pool.submit(task)] = task
            if not running:
                return
            for future, result in pool.finished(list(running)):
                yield running.pop(future), result
