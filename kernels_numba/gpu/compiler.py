"""From a Numba-CUDA kernel to machine code, cached on disk."""

import importlib
import importlib.metadata
import importlib.util
import inspect
import os
import re
import sys
import tempfile
import threading
import typing
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from kernels_numba.caching import source_digest

_HERE = Path(__file__).parent
_ENTRY = re.compile(rb"\.nv\.constant0\.(\w+)")  # the section of a kernel's arguments
_one_import_at_a_time = threading.Lock()


def find_kernel(module: str, name: str, constants: dict[str, int]) -> Callable[..., None]:
    """Numba freezes globals, so each set of `constants` gets a copy of the kernel's package."""
    from kernels_numba.gpu.runtime import target

    if not constants:
        return getattr(importlib.import_module(f"{__package__}.{module}"), name)
    package, _, inner = module.partition(".")
    copy = "_".join(map(str, (f"{__package__}.{package}", *constants.values(), *target.capability)))
    with _one_import_at_a_time:
        if copy not in sys.modules:
            spec: Any = importlib.util.spec_from_file_location(
                copy, _HERE / package / "__init__.py"
            )
            sys.modules[copy] = importlib.util.module_from_spec(spec)
        target.constants = constants
        return getattr(importlib.import_module(f"{copy}.{inner}"), name)


def build_arguments(kernel: Callable[..., None], words: Iterator[int]) -> list[Any]:
    """A kernel's arguments from flat words: an `int` takes one, a NamedTuple one a field."""

    def build(kind: Any) -> Any:
        if kind is int:
            return next(words)
        return kind(*map(build, typing.get_type_hints(kind).values()))

    hints = typing.get_type_hints(kernel)
    return [build(hints[name]) for name in inspect.signature(kernel).parameters]


def compile_cubin(
    module: str, name: str, constants: dict[str, int], capability: tuple[int, int]
) -> tuple[str, bytes]:
    """The kernel's symbol and its cubin. A cubin loads under a driver older than the compiler."""
    from cuda.core import Linker, LinkerOptions, ObjectCode
    from numba import typeof

    from kernels_numba.gpu import runtime

    runtime.target.capability = capability
    kernel = find_kernel(module, name, constants)
    signature = tuple(map(typeof, build_arguments(kernel, iter(int, 1))))
    bounds = getattr(kernel, "launch_bounds", None)
    code, _ = runtime.cuda.compile(
        kernel, signature, device=False, abi="numba", cc=capability,
        launch_bounds=bounds, output="ltoir",
    )  # fmt: skip
    # Linked as PTX, every division would be a call around which registers are saved.
    options = LinkerOptions(arch="sm_{}{}".format(*capability), link_time_optimization=True)
    cubin = bytes(Linker(ObjectCode.from_ltoir(code), options=options).link("cubin").code)
    return _ENTRY.findall(cubin)[0].decode(), cubin


def cached_cubin(
    module: str, name: str, constants: dict[str, int], capability: tuple[int, int]
) -> tuple[str, bytes]:
    version = importlib.metadata.version("numba-cuda")
    package = module.partition(".")[0]  # its modules import each other by relative names
    files = sorted((_HERE / package).glob("*.py")) or [_HERE / f"{module}.py"]
    digest = zlib.crc32("".join(map(source_digest, [*files, Path(__file__)])).encode())
    stem = "-".join(map(str, (module, name, *constants.values(), *capability, version, digest)))
    home = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    path = home / "decode-testbed" / f"{stem}.cubin"
    try:
        symbol, _, cubin = zlib.decompress(path.read_bytes()).partition(b"\n")  # has a checksum
        return symbol.decode(), cubin
    except (OSError, zlib.error):
        entry, cubin = compile_cubin(module, name, constants, capability)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
            file.write(zlib.compress(entry.encode() + b"\n" + cubin))
        os.replace(file.name, path)
    except OSError:
        pass  # a read-only home costs time, not correctness
    return entry, cubin
