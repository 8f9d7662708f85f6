"""A sweep's folder: a file for each finished run, and the tables once all have been tried."""

import json
import os
from pathlib import Path
from typing import Any

import pandas as pd

from testbed.core.errors import InputError
from testbed.results.atomic import write_file, writing
from testbed.results.display import to_csv
from testbed.results.summary import FORMAT_VERSION


class Store:
    def __init__(self, out: str | os.PathLike[str]) -> None:
        self._path = Path(out).expanduser()
        with writing(self._path):
            if (
                self._path.exists()
                and not (self._path / "points").is_dir()
                and any(self._path.iterdir())
            ):
                raise InputError(
                    f"{self._path}: holds files that are no sweep's; name a new folder"
                )
            (self._path / "points").mkdir(parents=True, exist_ok=True)

    def finished(self, key: str) -> dict[str, Any] | None:
        try:
            summary = json.loads((self._path / "points" / f"{key}.json").read_bytes())
        except (OSError, ValueError):
            return None
        return summary if isinstance(summary, dict) and "digest" in summary else None

    def add(self, key: str, summary: dict[str, Any]) -> None:
        write_file(self._path / "points" / f"{key}.json", json.dumps(summary, indent=2) + "\n")

    def write_tables(self, points: pd.DataFrame, runs: pd.DataFrame, about: dict[str, Any]) -> None:
        for name, table in (("runs", runs), ("sweep", points)):
            write_file(self._path / f"{name}.parquet", table.to_parquet(index=False))
            write_file(self._path / f"{name}.csv", to_csv(table))
        manifest = {"format_version": FORMAT_VERSION, **about}
        write_file(self._path / "sweep.json", json.dumps(manifest, indent=2) + "\n")
