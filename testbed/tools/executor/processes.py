"""Workers on this machine."""

import os
import pickle
import queue
import subprocess
import sys
import threading
from collections.abc import Callable
from concurrent import futures
from contextlib import ExitStack, suppress
from typing import Any

from testbed.core.errors import InputError
from testbed.core.host import usable_cores
from testbed.tools.executor.attempt import Failure, attempt

_ATTEMPTS = 3


class Processes:
    """Fresh interpreters on pipes.

    A caller's script needs no `__main__` guard, as it would with `multiprocessing`. And unlike
    there or with loky, a worker's death costs only its own task, and none outlives its parent.
    """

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
        replies.write(pickle.dumps(attempt(function, pickle.loads(inbox.get()), shared)))
        replies.flush()
