"""Where a report or a trace may be written."""

import os
from pathlib import Path

from testbed.core.errors import InputError
from testbed.results.atomic import writing

_RESULT_SUFFIXES = (".parquet", ".csv", ".yaml", ".yml", ".jsonl")
_RESULT_NAMES = ("summary.json", "sweep.json")


def checked_target(out: str | os.PathLike[str]) -> Path:
    """A slip of the tab key must not replace the results that were to be shown."""
    path = Path(out).expanduser()
    with writing(path):
        if path.exists() and not path.is_file():
            raise InputError(
                f"{path}: is {'a folder' if path.is_dir() else 'no file'}; name a file"
            )
        if path.exists() and (path.suffix in _RESULT_SUFFIXES or path.name in _RESULT_NAMES):
            raise InputError(f"{path}: holds a scenario or results; name another file")
    return path
