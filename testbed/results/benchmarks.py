"""The results of `pytest --benchmark`: a table with a row for each measured value."""

import os
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import pandas as pd

from testbed.core.errors import InputError
from testbed.core.overwriting import Made
from testbed.results.atomic import write_file
from testbed.results.benchmark_json import CONTEXT, FIXED, MEASURE, OPTIONAL, read_rows
from testbed.results.display import to_csv
from testbed.scenario import limits
from testbed.traces.columns import NumberColumn
from testbed.traces.spelling import parse_number, tidy
from testbed.traces.tables import Table, Wanted
from testbed.traces.units import plain_name

Results: TypeAlias = pd.DataFrame | str | os.PathLike[str]


def save_benchmarks(rows: Iterable[Mapping[str, Any]], path: Path) -> None:
    table = pd.DataFrame(list(rows), dtype=object).fillna("")  # NaN would make floats of a column
    write_file(path, to_csv(_in_order(table)), Made.BENCHMARK_TABLE)


def load_benchmarks(*paths: str | os.PathLike[str]) -> pd.DataFrame:
    """Read benchmark results into one table: our CSV, pytest-benchmark's JSON, or folders of them.

    A row has `benchmark`, `subject` (what was timed), `value` and `unit`, a column for each
    parameter of its case, and the `cpu`, `gpu`, `software` and `date` of the measurement. Newer
    files also give the `machine`, and the `noise` of a time as a share of it.
    """
    files = [file for path in paths for file in _files(Path(path).expanduser())]
    if not files:
        raise InputError("name one or more files of benchmark results")
    table = pd.concat(map(_read, files), ignore_index=True)
    names = _parameters(table)
    table[names] = table[names].convert_dtypes() if names else table[names]
    return _in_order(table)


def compare_benchmarks(results: Results, baseline: Results, tolerance: float = 0.1) -> pd.DataFrame:
    """Each result beside the baseline's for the same benchmark, case and subject.

    `speedup` is above 1 where the result is the better one. `verdict` is `better` or `worse`
    where they differ by more than `tolerance` and by more than their noise, and otherwise `same`,
    `new` or `missing`. A gain over a baseline from another machine is `unsure`.
    """
    if not tolerance >= 0:
        raise InputError(f"tolerance should be a share of 0 or more, not {tolerance}")
    keys = ["benchmark", "case", "subject", "unit"]
    new, old = (_with_case_and_hardware(as_table(each)) for each in (results, baseline))
    # Where the baseline has a case from several machines, the one from this machine counts.
    for column in "hardware", "machine":
        alike = old[column].isin(new[column])
        old = old[alike | ~alike.groupby([old[key] for key in keys]).transform("any")]
    # Of several other machines, the one that measured it last counts.
    by_date = old.sort_values("date", kind="stable")
    old = old[old["machine"] == by_date.groupby(keys)["machine"].transform("last").sort_index()]
    new, old = _indexed(new, keys), _indexed(old, keys)
    order = new.index.append(old.index).unique()
    new, old = new.reindex(order), old.reindex(order)
    table = pd.DataFrame({"baseline": old["value"], "value": new["value"]}).reset_index()
    ratio = (table["baseline"] / table["value"]).where(table["baseline"] != table["value"], 1.0)
    table["speedup"] = ratio.where(~table["unit"].map(more_is_better).astype(bool), 1 / ratio)
    margin = 1 + np.maximum(tolerance, (new["noise"] + old["noise"]).to_numpy())
    gain = table["speedup"] > margin
    verdicts = {
        "missing": table["value"].isna(),
        "new": table["baseline"].isna(),
        "better": gain & (new["machine"] == old["machine"]).to_numpy(),
        "unsure": gain,
        "worse": table["speedup"] < 1 / margin,
    }
    table["verdict"] = np.select(list(verdicts.values()), list(verdicts), "same")
    table["same_hardware"] = (new["hardware"] == old["hardware"]).to_numpy()
    return table


def more_is_better(unit: str) -> bool:
    """Rates and speed-ups, as against times, sizes and errors."""
    return unit == "x" or unit.endswith("/s")


def case_names(table: pd.DataFrame) -> pd.Series:
    """Each row's parameters as one text, such as `rows=64 vocab=128256`."""

    def name(row: Mapping[Any, Any]) -> str:
        given = {key: value for key, value in row.items() if pd.notna(value)}
        return " ".join(
            f"{key}={value:.12g}" if isinstance(value, float) else f"{key}={value}"
            for key, value in given.items()
        )

    rows = table[sorted(_parameters(table))].astype(object).to_dict("index").values()
    return pd.Series([name(row) for row in rows] or "", table.index, dtype=object)


def as_table(results: Results) -> pd.DataFrame:
    return results if isinstance(results, pd.DataFrame) else load_benchmarks(results)


def _parameters(table: pd.DataFrame) -> list[str]:
    return [name for name in table.columns if name not in FIXED]


def _in_order(table: pd.DataFrame) -> pd.DataFrame:
    optional = [name for name in OPTIONAL if name in table]
    return table[[*MEASURE, *_parameters(table), *optional, *CONTEXT]]


def _files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    # The last two are where --benchmark-save puts its files.
    for pattern in "benchmarks*.csv", "benchmarks*.json", "[0-9]*_*.json", "*/[0-9]*_*.json":
        if found := sorted(path.glob(pattern)):
            return found
    raise InputError(f"{path}: holds no benchmarks*.csv, and no results of pytest-benchmark")


def _read(path: Path) -> pd.DataFrame:
    if path.suffix.lower() != ".json":
        return _read_csv(path)
    if rows := read_rows(path):
        return pd.DataFrame(rows)
    raise InputError(f"{path}: has no results")


def _read_csv(path: Path) -> pd.DataFrame:
    fixed = {name: Wanted([name]) for name in (*MEASURE, *CONTEXT)}
    header = Table(path, fixed, "; was it saved by `pytest --benchmark`?", limits.BENCHMARK_BYTES)
    if next(iter(header), None) is None:
        raise InputError(f"{path}: has no results")
    names = [name for name in header.names if name and plain_name(name) not in fixed]
    columns: dict[str, list[Any]] = defaultdict(list)
    values = NumberColumn("value")
    for batch in replace(header, wanted=fixed | {name: Wanted([name]) for name in names}):
        for role, cells in batch.columns.items():
            texts = ["" if cell is None else str(cell).strip() for cell in cells]
            if role in MEASURE and not all(texts):
                batch.fail(texts.index(""), role, "is empty")
            columns[role] += map(float, values.decimals(batch)) if role == "value" else texts
    cases = {name: _parameter_values(columns[name], values.mark or ".") for name in names}
    return pd.DataFrame({name: columns[name] for name in fixed} | cases)


def _parameter_values(texts: list[str], mark: str) -> list[Any]:
    if {text.lower() for text in texts} <= {"true", "false", ""}:
        return [text.lower() == "true" if text else None for text in texts]
    try:
        return [float(parse_number(tidy(text), mark)) if text else np.nan for text in texts]
    except ValueError:
        return [text or None for text in texts]


def _with_case_and_hardware(table: pd.DataFrame) -> pd.DataFrame:
    table = table.reset_index(drop=True)
    optional, hardware = table.reindex(columns=list(OPTIONAL)), table["cpu"] + table["gpu"]
    return table.assign(
        case=case_names(table),
        hardware=hardware,
        machine=hardware + optional["machine"].astype(object).fillna("").astype(str),
        noise=pd.to_numeric(optional["noise"], errors="coerce").fillna(0).astype(float),
    )


def _indexed(table: pd.DataFrame, keys: list[str]) -> pd.DataFrame:
    twice = table[table.duplicated(keys)]
    if len(twice):
        name = " ".join(twice.iloc[0][keys[:3]])
        raise InputError(f"{name} was measured twice; compare the results of one machine at a time")
    return table.set_index(keys)
