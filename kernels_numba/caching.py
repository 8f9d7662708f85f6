"""Disk-cache keys that follow a kernel's imports.

Numba's cache notices an edit to a function's own file only, and would go on running stale copies
of the helpers that it calls in other files.
"""

import functools
import hashlib
import re
import types
from pathlib import Path
from typing import Any

_ROOT = Path(__file__).parent
_IMPORT = re.compile(r"^\s*from kernels_numba([\w.]*) import (\([^)]*\)|.*)", re.MULTILINE)


def keyed_by_imports(function: Any) -> Any:
    """A copy of `function` whose cache file is named after all the kernel source it can reach."""
    copy = types.FunctionType(
        function.__code__,
        function.__globals__,
        function.__name__,
        function.__defaults__,
        function.__closure__,
    )
    functools.update_wrapper(copy, function)
    del copy.__wrapped__  # type: ignore[attr-defined]
    copy.__qualname__ += "_" + source_digest(Path(function.__code__.co_filename))
    return copy


@functools.cache
def source_digest(path: Path) -> str:
    reached, pending = {path}, [path]
    while pending:
        found = _imports(pending.pop()) - reached
        reached |= found
        pending += found
    source = b"".join(file.read_bytes() for file in sorted(reached))
    return hashlib.sha256(source).hexdigest()[:10]


@functools.cache
def _imports(path: Path) -> frozenset[Path]:
    candidates = []
    for module, names in _IMPORT.findall(path.read_text(encoding="utf-8")):
        target = _ROOT.joinpath(*module.split("."))
        candidates.append(target.with_suffix(".py"))
        candidates += [target / f"{name}.py" for name in re.findall(r"\w+", names)]
    return frozenset(file for file in candidates if file.is_file())
