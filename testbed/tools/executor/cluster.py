"""Workers of a Dask cluster."""

import pickle
import warnings
from collections.abc import Callable
from concurrent import futures
from contextlib import ExitStack
from typing import Any

from testbed.core.errors import BackendError, InputError, missing_extra
from testbed.tools.executor.attempt import Failure, attempt

_CONNECT_S = 10


class Cluster:
    def __init__(
        self, stack: ExitStack, function: Callable[..., Any], shared: Any, address: str
    ) -> None:
        try:
            import distributed
        except ImportError:
            raise missing_extra("dask", "a Dask scheduler") from None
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
    return attempt(function, task, shared)
