"""The one import of `numba.cuda`, and the decorators of kernels and device functions.

A kernel is a plain function whose arguments are annotated `int` or with a NamedTuple of ints.
"""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np

# numba-cuda 0.30 refers to this alias, which NumPy 2.5 dropped.
if not hasattr(np, "row_stack"):
    vars(np)["row_stack"] = np.vstack

from numba import config
from numba import cuda as cuda

SIMULATED = bool(config.ENABLE_CUDASIM)
# The GPU being compiled for, which decides the instructions that primitives may use, and the
# constants that stand for the macros of C++.
target = SimpleNamespace(capability=(7, 5), constants={})

# Casts, untyped since mypy would hold a NumPy scalar apart from the number that Numba sees.
Real = Any
f32: Any = np.float32
f64: Any = np.float64
i64: Any = np.int64
u32: Any = np.uint32
u64: Any = np.uint64


def device(function: Callable[..., Any]) -> Any:
    """A device function. Inlining lets constants and shared-memory addresses flow into it."""
    if SIMULATED:
        return cuda.jit(function, device=True) if "cuda" in function.__code__.co_names else function
    return cuda.jit(function, device=True, forceinline=True)


def launch_bounds(threads: int, blocks: int = 1) -> Callable[[Any], Any]:
    """Cap a kernel's registers so that `blocks` blocks of `threads` fit a multiprocessor."""

    def mark(kernel: Any) -> Any:
        kernel.launch_bounds = (threads, blocks)
        return kernel

    return mark
