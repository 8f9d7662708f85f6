"""One try at a task, on whichever worker."""

import threading
from collections.abc import Callable
from typing import Any, NamedTuple

from testbed.core.errors import BackendError, InputError

# A run is bound by the GIL and Numba's thread pool takes one caller, so Dask's threads take turns.
_ONE_AT_A_TIME = threading.Lock()


class Failure(NamedTuple):
    """In place of a result: the task raised, or its worker was lost every time."""

    message: str
    bad_input: bool = False


def attempt(function: Callable[..., Any], task: Any, shared: tuple[Any, ...]) -> Any:
    try:
        with _ONE_AT_A_TIME:
            return function(task, *shared)
    except (InputError, BackendError) as error:
        return Failure(str(error), bad_input=True)
    except (Exception, SystemExit) as error:
        return Failure(f"{type(error).__name__}: {error}")
