"""Fingerprints the code that a scenario names, so that an edit to it makes a sweep run again."""

import hashlib
import importlib.machinery
import importlib.util
import os
import re
import sys
from collections.abc import Iterable
from pathlib import Path

_IMPORT = re.compile(rb"^[ \t]*(?:from[ \t]+(\w+)|import[ \t]+([\w., \t]+))", re.MULTILINE)
_OURS = {"testbed", "kernels_numba", "kernels_cupy"}


def code_fingerprint(names: Iterable[str]) -> str:
    """Over their whole packages, and over the user's own modules that those import."""
    named = {re.split(r"\W", name)[0] for name in names} - {""}
    seen, pending, files = named | _OURS, list(named - _OURS), {}
    while pending:
        package = pending.pop()
        for path in _sources(package, installed_too=package in named):
            source = path.read_bytes()
            files[package, path] = hashlib.sha256(source).digest()
            imported = b" ".join(map(b" ".join, _IMPORT.findall(source))).decode()
            found = set(re.findall(r"(?<![\w.])\w+", imported)) - seen - sys.stdlib_module_names
            seen |= found
            pending += found
    return hashlib.sha256(b"".join(files[key] for key in sorted(files))).hexdigest()


def _sources(package: str, installed_too: bool) -> list[Path]:
    """Found without importing it, in the places where a plug-in is looked for."""
    spec = importlib.machinery.PathFinder.find_spec(package, [*sys.path, os.getcwd()])
    if spec is None and package not in sys.modules:
        spec = importlib.util.find_spec(package)  # an editable install has a finder of its own
    places = [] if spec is None else spec.submodule_search_locations or [spec.origin or ""]
    files: list[Path] = []
    for place in map(Path, places):
        if installed_too or not {"site-packages", "dist-packages"} & set(place.parts):
            files += [place, *place.rglob("*.py")]
    return [path for path in files if path.is_file()]
