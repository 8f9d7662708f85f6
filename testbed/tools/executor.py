"""Runs independent tasks in local processes or on a Dask cluster, and survives lost workers."""

import os
import pickle
import queue
import subprocess
import sys
import threading
import warnings
from collections.abc import Callable, Generator, Iterable
from concurrent import futures
from contextlib import ExitStack, suppress
from itertools import islice
from typing import Any, NamedTuple

from testbed.core.errors import BackendError, InputError

_ATTEMPTS = 3
_CONNECT_S = 10
# A run is bound by the GIL and Numba's thread pool takes one caller, so Dask's threads take turns.
_ONE_AT_A_TIME = threading.Lock()


class Failure(NamedTuple):
    """In place of a result: the task raised, or its worker was lost every time."""

    message: str
    bad_input: bool = False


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
            pool: _Processes | _Cluster = _Processes(stack, function, shared, workers)
        else:
            pool = _Cluster(stack, function, shared, scheduler)
        waiting = iter(tasks)
        running: dict[Any, Any] = {}
        while True:
            for task in islice(waiting, max(pool.capacity() - len(running), 0)):
                running[pool.submit(task)] = task
            if not running:
                return
            for future, result in pool.finished(list(running)):
                yield running.pop(future), result


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _attempt(function: Callable[..., Any], task: Any, shared: tuple[Any, ...]) -> Any:
    try:
        with _ONE_AT_A_TIME:
            return function(task, *shared)
    except (InputError, BackendError) as error:
        return Failure(str(error), bad_input=True)
    except (Exception, SystemExit) as error:
        return Failure(f"{type(error).__name__}: {error}")


class _Processes:
    """Fresh interpreters on pipes. Unlike with `multiprocessing`, a caller's script needs no
    `__main__` guard, a worker's death costs only its own task, and none outlives its parent."""

    def __init__(
        self, stack: ExitStack, function: Callable[..., Any], shared: Any, workers: int | None
    ) -> None:
        if workers is not None and not 1 <= workers <= 1024:
            raise InputError(f"workers should be from 1 to 1024, not {workers}")
        self._count = workers or usable_cores()
        self._greeting = pickle.dumps((function, shared))
        self._threads = stack.enter_context(futures.ThreadPoolExecutor(self._count))
        self._children: dict[int, subprocess.Popen[bytes]] = {}  # by the thread that feeds it
        self._lock, self._stopped = threading.Lock(), False
        stack.callback(self._stop)

    def capacity(self) -> int:
        return 2 * self._count

    def submit(self, task: Any) -> Any:
        return self._threads.submit(self._call, pickle.dumps(task))

    def finished(self, running: list[Any]) -> list[tuple[Any, Any]]:
        done = futures.wait(running, return_when=futures.FIRST_COMPLETED).done
        return [(future, future.result()) for future in running if future in done]

    def _call(self, task: bytes) -> Any:
        thread, status = threading.get_ident(), None
        for _ in range(_ATTEMPTS):
            with self._lock:
                if self._stopped:
                    break
                fresh = thread not in self._children
                if fresh:
                    self._children[thread] = self._start()
                child: Any = self._children[thread]
            try:
                for message in [self._greeting, task] if fresh else [task]:
                    pickle.dump(message, child.stdin)
                child.stdin.flush()
                return pickle.load(child.stdout)
            except (OSError, EOFError, ValueError, pickle.UnpicklingError):
                with self._lock:
                    status = _end(self._children.pop(thread, child))
        return Failure(f"its worker was lost {_ATTEMPTS} times, last with exit status {status}")

    def _start(self) -> "subprocess.Popen[bytes]":
        threads = str(max(usable_cores() // self._count, 1))
        defaults = dict.fromkeys(("NUMBA_NUM_THREADS", "OMP_NUM_THREADS"), threads)
        path = os.pathsep.join(os.path.abspath(entry) for entry in sys.path)
        return subprocess.Popen(
            [sys.executable, "-P", "-c", f"from {__name__} import _serve; _serve()"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={**defaults, **os.environ, "PYTHONPATH": path},
            start_new_session=True,  # Ctrl-C is the parent's to handle
        )

    def _stop(self) -> None:
        with self._lock:
            self._stopped = True
            children = list(self._children.values())
        for child in children:
            child.kill()
        self._threads.shutdown(cancel_futures=True)
        for child in children:
            _end(child)


def _end(child: Any) -> int:
    child.kill()
    for pipe in (child.stdin, child.stdout):
        with suppress(OSError):
            pipe.close()
    return child.wait()


def _serve() -> None:
    """A local worker's life."""
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # what a task prints must not reach the pipe
    inbox: queue.SimpleQueue[bytes] = queue.SimpleQueue()

    def listen() -> None:
        with suppress(EOFError, pickle.UnpicklingError):
            while True:
                inbox.put(pickle.load(requests))
        os._exit(0)  # the parent is gone

    threading.Thread(target=listen, daemon=True).start()
    function, shared = pickle.loads(inbox.get())
    while True:
        replies.write(pickle.dumps(_attempt(function, pickle.loads(inbox.get()), shared)))
        replies.flush()


class _Cluster:
    def __init__(
        self, stack: ExitStack, function: Callable[..., Any], shared: Any, address: str
    ) -> None:
        try:
            import distributed
        except ImportError:
            raise BackendError(
                "--scheduler needs Dask: pip install 'decode-testbed[dask]'"
            ) from None
        try:
            client = distributed.Client(address, timeout=_CONNECT_S, set_as_default=False)
        except (OSError, ValueError) as error:
            raise InputError(f"no Dask scheduler answers at {address}: {error}") from None
        self._client, self._function = stack.enter_context(client), function
        self._dask = distributed
        # As a task, unlike scattered data, it can be made again after its worker is lost.
        with warnings.catch_warnings(action="ignore"):
            self._shared = client.submit(pickle.loads, pickle.dumps(shared), pure=False)

    def capacity(self) -> int:
        return 2 * max(len(self._client.nthreads()), 1)

    def submit(self, task: Any) -> Any:
        # Pickled, or Dask would look for tasks and keys of its own inside it.
        packed = pickle.dumps((self._function, task))
        return self._client.submit(_attempt_packed, packed, self._shared, pure=False)

    def finished(self, running: list[Any]) -> list[tuple[Any, Any]]:
        first = next(self._dask.as_completed(running, loop=self._client.loop))
        return [(each, self._result(each)) for each in running if each is first or each.done()]

    def _result(self, future: Any) -> Any:
        try:
            return future.result()
        except futures.CancelledError:
            raise BackendError("the Dask scheduler was lost") from None
        except Exception as error:
            return Failure(f"{type(error).__name__}: {error}")


def _attempt_packed(packed: bytes, shared: tuple[Any, ...]) -> Any:
    function, task = pickle.loads(packed)
    return _attempt(function, task, shared)
