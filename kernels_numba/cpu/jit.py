"""The decorator of every CPU kernel."""

from collections.abc import Callable
from typing import Any

import numba
from numba.core.caching import FunctionCache
from numba.core.runtime import rtsys

from kernels_numba.caching import keyed_by_imports


class _LoadingContext:
    """Numba's target context, as loading machine code needs it.

    Its own `refresh` imports the whole compiler, which would be a quarter of a warm start.
    """

    def __init__(self, context: Any) -> None:
        self._context = context

    def __getattr__(self, name: str) -> Any:
        return getattr(self._context, name)

    def refresh(self) -> None:
        rtsys.initialize(self._context)


class _QuickCache(FunctionCache):
    def load_overload(self, signature: Any, context: Any) -> Any:
        loaded = super().load_overload(signature, _LoadingContext(context))
        return loaded and loaded._replace(target_context=context)


def jit(function: Callable[..., Any] | None = None, *, cache: bool = True, **options: Any) -> Any:
    """`njit`, cached on disk, without the GIL and with IEEE division: `@jit` or `@jit(...)`."""
    if function is None:
        return lambda function: jit(function, cache=cache, **options)
    function = keyed_by_imports(function)
    defaults = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}
    compiled = numba.jit(function, nopython=True, **defaults | options)
    if cache:
        compiled._cache = _QuickCache(function)
    return compiled
