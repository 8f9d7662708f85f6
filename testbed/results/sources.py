"""Runs and sweeps, however they were given."""

import os
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, TypeAlias

import pandas as pd
import pyarrow as pa

from testbed.core.errors import InputError
from testbed.results.run import Run, load
from testbed.traces.text import reading

Folder = str | os.PathLike[str]
OneRun = Run | Folder
Runs = OneRun | Iterable[OneRun] | Mapping[Any, OneRun]
Sweep: TypeAlias = pd.DataFrame | Folder


def as_run(run: OneRun) -> Run:
    if not isinstance(run, Run | str | os.PathLike):
        raise TypeError(f"expected one run or its folder, not a {type(run).__name__}")
    return run if isinstance(run, Run) else load(run)


def as_runs(runs: Runs) -> dict[str, Run]:
    return {name: as_run(run) for name, run in named(runs).items()}


def is_sweep(source: Any) -> bool:
    if isinstance(source, str | os.PathLike):
        folder = Path(source).expanduser()
        with reading(folder):
            return (folder / "sweep.json").exists() or (folder / "points").is_dir()
    return isinstance(source, pd.DataFrame)


def as_sweep(sweep: Sweep) -> tuple[pd.DataFrame, list[str]]:
    """The table with a row for each point, and the keys that were varied."""
    table = sweep if isinstance(sweep, pd.DataFrame) else _read_sweep(Path(sweep).expanduser())
    if not {"seeds", "failed"} <= set(table.columns) or table.empty:
        raise InputError("not a sweep's table: it needs rows, and the columns `seeds` and `failed`")
    return table, list(table.columns[: list(table.columns).index("seeds")])


def sweep_deployments(sweep: Sweep) -> list[dict[str, Any]]:
    """The different `engine` and `deployment` entries of its runs, which only a folder has."""
    if isinstance(sweep, pd.DataFrame) or not Path(sweep, "runs.parquet").expanduser().exists():
        return []
    runs = _read_parquet(Path(sweep, "runs.parquet").expanduser())
    runs = runs[runs["error"].isna()].filter(regex=r"^(engine|deployment)\.[a-z_]+$")
    found: list[dict[str, Any]] = []
    for _, row in runs.drop_duplicates().convert_dtypes().iterrows():
        found.append({})
        for column, value in row.dropna().items():
            section, key = str(column).split(".")
            found[-1].setdefault(section, {})[key] = value
    return found


def named(sources: Any) -> dict[str, Any]:
    """A folder goes by its own name, with as many of its parents as tell it from the others."""
    if isinstance(sources, Mapping):
        names, listed = list(map(str, sources)), list(sources.values())
    else:
        single = isinstance(sources, str | pd.DataFrame) or not isinstance(sources, Iterable)
        listed = [sources] if single else list(sources)
        paths = [_path_parts(source) for source in listed]
        depth = 1
        while len({path[-depth:] for path in paths}) < len(set(paths)):
            depth += 1
        names = [str(Path(*path[-depth:])) for path in paths]
    if not listed:
        raise InputError("name one or more runs")
    counts, seen = Counter(names), Counter[str]()
    by_name = {}
    for name, source in zip(names, listed, strict=True):
        unique = name
        while unique in by_name or counts[unique] > (unique == name):
            seen[name] += 1
            unique = f"{name} {seen[name]}"
        by_name[unique] = source
    return by_name


def _path_parts(source: Any) -> tuple[str, ...]:
    path = source.path if isinstance(source, Run) else source
    if isinstance(path, str | os.PathLike):
        return Path(os.path.abspath(path)).parts
    return ("sweep" if isinstance(source, pd.DataFrame) else "run",)


def _read_sweep(folder: Path) -> pd.DataFrame:
    if not is_sweep(folder):
        raise InputError(f"{folder}: {'not a' if folder.exists() else 'no such'} sweep folder")
    if not (folder / "sweep.json").exists():
        raise InputError(f"{folder}: the sweep has not finished; run it again to resume it")
    return _read_parquet(folder / "sweep.parquet")


def _read_parquet(path: Path) -> pd.DataFrame:
    try:
        with reading(path):
            return pd.read_parquet(path)
    except pa.ArrowException as error:
        raise InputError(f"{path}: cannot be read: {error}") from None
