"""The decorator of every CPU kernel."""

import pickle
import zlib
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numba
from numba.core.caching import FunctionCache, IndexDataCacheFile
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


class _CheckedFiles(IndexDataCacheFile):
    """A file that is damaged counts as missing. Damaged machine code would crash the process."""

    def _load_index(self) -> Any:
        with suppress(Exception):
            return super()._load_index()
        return {}

    def save(self, key: Any, data: Any) -> None:
        # With its key, as two processes that compile at once can give two entries one file.
        packed = self._dump((key, data))
        super().save(key, (zlib.crc32(packed), packed))

    def load(self, key: Any) -> Any:
        with suppress(Exception):
            checksum, packed = super().load(key)
            if checksum == zlib.crc32(packed):
                own_key, data = pickle.loads(packed)
                return data if own_key == key else None
        return None


class _QuickCache(FunctionCache):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        stamp = self._impl.locator.get_source_stamp()
        self._cache_file = _CheckedFiles(self.cache_path, self._impl.filename_base, stamp)

    def load_overload(self, signature: Any, context: Any) -> Any:
        loaded = super().load_overload(signature, _LoadingContext(context))
        return loaded and loaded._replace(target_context=context)

    def save_overload(self, signature: Any, compiled: Any) -> None:
        with suppress(OSError):  # the folder has gone, or the disk is full
            super().save_overload(signature, compiled)


def jit(function: Callable[..., Any] | None = None, *, cache: bool = True, **options: Any) -> Any:
    """`njit`, cached on disk, without the GIL and with IEEE division: `@jit` or `@jit(...)`."""
    if function is None:
        return lambda function: jit(function, cache=cache, **options)
    function = keyed_by_imports(function)
    defaults = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}
    compiled = numba.jit(function, nopython=True, **defaults | options)
    if cache:
        with suppress(RuntimeError):  # Numba finds no folder that it may write to
            compiled._cache = _QuickCache(function)
    return compiled
