"""The decorator of every CPU kernel."""

from collections.abc import Callable
from typing import Any

import numba

from kernels_numba.caching import keyed_by_imports


def jit(function: Callable[..., Any] | None = None, **options: Any) -> Any:
    """`njit`, cached on disk, without the GIL and with IEEE division: `@jit` or `@jit(...)`."""
    if function is None:
        return lambda function: jit(function, **options)
    defaults = {"cache": True, "nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}
    return numba.jit(keyed_by_imports(function), nopython=True, **defaults | options)
