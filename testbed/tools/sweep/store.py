"""A sweep's folder: a file for each finished run, and the tables once all have been tried."""

import json
import os
from pathlib import Path
from typing import Any

import pandas as pd

from testbed.core.errors import InputError
from testbed.core.overwriting import Made, checked_target, names_in, writing
from testbed.results.atomic import write_file
from testbed.results.display import to_csv
from testbed.results.summary import FORMAT_VERSION

_TABLES = ("runs.parquet", "runs.csv", "sweep.parquet", "sweep.csv")


class Store:
    def __init__(self, out: str | os.PathLike[str]) -> None:
        self._path = Path(out).expanduser()
        self._points = self._path / "points"
        with writing(self._path):
            if self._path.exists() and names_in(self._path) and not self._points.is_dir():
                raise InputError(
                    f"{self._path}: holds files that are no sweep's; name a new folder"
                )
            for name in _TABLES:
                checked_target(self._path / name, Made.SWEEP_TABLE)
            checked_target(self._path / "sweep.json", Made.SWEEP_MANIFEST)
            self._points.mkdir(parents=True, exist_ok=True)

    def finished(self, key: str) -> dict[str, Any] | None:
        try:
            summary = json.loads((self._points / f"{key}.json").read_bytes())
        except (OSError, ValueError):
            return None
        return summary if isinstance(summary, dict) and "digest" in summary else None

    def add(self, key: str, summary: dict[str, Any]) -> None:
        path = self._points / f"{key}.json"
        with writing(path):
            path.unlink(missing_ok=True)  # a damaged one; its name shows that it is ours
        write_file(path, json.dumps(summary, indent=2) + "\n")

    def write_tables(self, points: pd.DataFrame, runs: pd.DataFrame, about: dict[str, Any]) -> None:
        for name, table in (("runs", runs), ("sweep", points)):
            for suffix, content in (
                ("parquet", table.to_parquet(index=False)),
                ("csv", to_csv(table)),
            ):
                write_file(self._path / f"{name}.{suffix}", content, Made.SWEEP_TABLE)
        manifest = json.dumps({"format_version": FORMAT_VERSION, **about}, indent=2) + "\n"
        write_file(self._path / "sweep.json", manifest, Made.SWEEP_MANIFEST)
