"""CUDA C++ kernels, loaded as CuPy RawKernels."""

import re
from pathlib import Path
from typing import Any

_HERE = Path(__file__).parent
_INCLUDE = re.compile(r'^#include "([\w./]+)".*$', re.MULTILINE)
# No contraction: a multiply and an add are fused only where the source says so.
OPTIONS = ("--std=c++17", "--fmad=false")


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
