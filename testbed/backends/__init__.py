"""The choice of back end. This is the only package that imports kernels, and it does so lazily."""

from __future__ import annotations

import functools
import importlib.util
import os
from typing import TYPE_CHECKING

from testbed.core.errors import BackendError, InputError, missing_extra

if TYPE_CHECKING:
    from testbed.backends.gpu import Gpu

BACKENDS = ("cpu", "numba-cuda", "cupy")
_PACKAGES = {"cupy": "cupy", "numba-cuda": "numba_cuda"}


def resolve(name: str) -> str:
    """The back end that `name` means, once it is known to run. `auto` prefers a real GPU."""
    if name == "auto":
        return best_gpu() or "cpu"
    if name not in BACKENDS:
        raise InputError(f"backend must be one of {', '.join(BACKENDS)} or auto, not {name!r}")
    if name != "cpu":
        get_gpu(name)
    return name


@functools.cache
def best_gpu() -> str | None:
    """The fastest GPU back end that runs on real hardware here, if any does."""
    for name in _PACKAGES:
        try:
            if not get_gpu(name).simulated:
                return name
        except BackendError:
            continue
    return None


def get_gpu(name: str, device: int = 0) -> Gpu:
    """The device behind a GPU back end; a `BackendError` says what is missing."""
    if (name, device) not in OPEN_GPUS:
        OPEN_GPUS[name, device] = _open(name, device)
    return OPEN_GPUS[name, device]


OPEN_GPUS: dict[tuple[str, int], Gpu] = {}


def _open(name: str, device: int) -> Gpu:
    if importlib.util.find_spec(_PACKAGES[name]) is None:
        raise missing_extra(name, f"the {name} back end")
    if name == "numba-cuda" and os.environ.get("NUMBA_ENABLE_CUDASIM", "0") not in ("", "0"):
        from testbed.backends.simulated_gpu import NumbaSimulator

        return NumbaSimulator()
    from testbed.backends.cuda_gpu import CudaGpu

    gpu = CudaGpu(name, device)
    if name == "cupy":
        from kernels_cupy import ensure_cache

        ensure_cache()
    return gpu
