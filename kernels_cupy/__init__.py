"""CUDA C++ kernels, loaded as CuPy RawKernels."""

import os
import re
import tempfile
from pathlib import Path
from typing import Any

_HERE = Path(__file__).parent
_INCLUDE = re.compile(r'^#include "([\w./]+)".*$', re.MULTILINE)
# No contraction: a multiply and an add are fused only where the source says so.
OPTIONS = ("--std=c++17", "--fmad=false")


def ensure_cache() -> None:
    """Call it before importing CuPy, which fails where it cannot write its cache."""
    folder = os.environ.get("CUPY_CACHE_DIR") or os.path.expanduser("~/.cupy/kernel_cache")
    try:
        os.makedirs(folder, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError:
        os.environ.update(CUPY_CACHE_IN_MEMORY="1", CUPY_CACHE_DIR=os.path.dirname(__file__))


def source(module: str, constants: dict[str, int]) -> str:
    """MODULE.cu with its headers pasted in, so that CuPy's cache notices an edit to any of them."""
    seen: set[Path] = set()

    def paste(path: Path) -> str:
        if path in seen:
            return ""
        seen.add(path)
        text = path.read_text(encoding="utf-8").replace("#pragma once", "")
        return _INCLUDE.sub(lambda match: paste((path.parent / match[1]).resolve()), text)

    macros = "".join(f"#define {name} {int(value)}\n" for name, value in constants.items())
    return macros + paste(_HERE / f"{module.replace('.', '/')}.cu")


def raw_kernel(module: str, name: str, constants: dict[str, int], device: int) -> Any:
    """The RawKernel's compiled function on `device`."""
    import cupy

    kernel = cupy.RawKernel(source(module, constants), name, options=OPTIONS)
    with cupy.cuda.Device(device):
        return kernel.kernel
