"""Fingerprints the code that a scenario names, so that an edit to it makes a sweep run again."""

import hashlib
import importlib.machinery
import importlib.util
import os
import re
import sys
from collections.abc import Iterable
from functools import cache
from pathlib import Path

_IMPORT = re.compile(rb"^[ \t]*(?:from[ \t]+(\w+)|import[ \t]+([\w., \t]+))", re.MULTILINE)
_OURS = {"testbed", "kernels_numba", "kernels_cupy"}


class CodeFingerprints:
    """Looks at each package once, however many scenarios name it."""

    def __init__(self) -> None:
        self._package = cache(_read_package)

    def of(self, names: Iterable[str]) -> str:
        """Over their whole packages, and over the user's own modules that those import."""
        named = {re.split(r"\W", name)[0] for name in names} - {""} - _OURS
        seen, pending, digests = named | _OURS, list(named), []
        while pending:
            name = pending.pop()
            digest, imports = self._package(name, name in named)
            digests.append(digest)
            pending += imports - seen
            seen |= imports
        return hashlib.sha256(b"".join(sorted(digests))).hexdigest()


def _read_package(name: str, installed_too: bool) -> tuple[bytes, set[str]]:
    """A digest, and the packages that it imports.

    An installed engine has thousands of files, so sizes and times stand for their contents.
    """
    digests: list[bytes] = []
    imported: list[bytes] = []
    for place in _places(name):
        installed = bool({"site-packages", "dist-packages"} & set(place.parts))
        if installed and not installed_too:
            continue
        for path in filter(Path.is_file, sorted([place, *place.rglob("*.py")])):
            if installed:
                status = path.stat()
                digests.append(b"%d %d" % (status.st_size, status.st_mtime_ns))
            else:
                digests.append(hashlib.sha256(source := path.read_bytes()).digest())
                imported += map(b" ".join, _IMPORT.findall(source))
    names = set(re.findall(r"(?<![\w.])\w+", b" ".join(imported).decode()))
    return b"".join(digests), names - sys.stdlib_module_names


def _places(package: str) -> list[Path]:
    """Found without importing it, in the places where a plug-in is looked for."""
    spec = importlib.machinery.PathFinder.find_spec(package, [*sys.path, os.getcwd()])
    if spec is None and package not in sys.modules:
        spec = importlib.util.find_spec(package)  # an editable install has a finder of its own
    if spec is None:
        return []
    if spec.submodule_search_locations:
        return list(map(Path, spec.submodule_search_locations))
    return [Path(spec.origin)] if spec.origin else []
