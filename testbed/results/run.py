"""A finished run, in memory or in its folder."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from testbed.core.errors import InputError
from testbed.results.summary import FORMAT_VERSION, LATENCIES, STATISTICS, flatten
from testbed.scenario import limits
from testbed.traces.text import read_text, reading

if TYPE_CHECKING:
    import pandas as pd

    from testbed.scenario.schema import Scenario

RUN_FILES = ("summary.json", "scenario.yaml", "requests.parquet", "steps.parquet")
_SUMMARY_KEYS = (
    *("digest", "token_digest", "backend", "requests", "steps", "simulated_s", "outcomes.length"),
    *(f"{latency}.{statistic}" for latency in LATENCIES for statistic in STATISTICS),
)
_ORDER = {
    "requests": ["arrival_ms", "id", "submission", "sample"],
    "steps": ["time_ms", "replica", "step"],
    "chunks": ["id", "submission", "sample"],
    "transfers": ["end_ms", "replica"],
}
_COLUMNS = {  # what every folder has, besides the columns that it is ordered by
    "requests": (
        *("outcome", "reason", "first_token_ms", "finish_ms", "replica", "preemptions"),
        *("prompt_tokens", "cached_tokens", "output_tokens", "tokens"),
    ),
    "steps": (
        *("duration_ms", "batch_tokens", "sampled_tokens", "running", "waiting", "preemptions"),
        *("used_blocks", "shared_blocks", "cached_blocks", "free_blocks"),
    ),
    "transfers": ("tier", "direction", "blocks", "new_blocks", "ok"),
}


class Run:
    """The results of a run. Tables are read when they are first used."""

    def __init__(
        self,
        summary: dict[str, Any],
        path: Path | None = None,
        scenario: Scenario | None = None,
        tables: Mapping[str, list[Any]] | None = None,
    ) -> None:
        self.summary = summary
        self.path = path
        self._scenario, self._tables = scenario, tables

    def __repr__(self) -> str:
        facts = ", ".join(
            f"{key}={self.summary[key]!r}" for key in ("requests", "backend", "digest")
        )
        return f"Run({facts})"

    def _repr_html_(self) -> str:
        from testbed.results.summary_html import summary_html

        return str(summary_html(self.summary))

    @cached_property
    def requests(self) -> pd.DataFrame:
        """A row for each sequence that was asked for, in order of arrival."""
        return self._frame("requests")

    @cached_property
    def steps(self) -> pd.DataFrame:
        """A row for each step of each replica, in order of time."""
        return self._frame("steps")

    @cached_property
    def chunks(self) -> pd.DataFrame | None:
        """A row for each message to a client, if the scenario saved them."""
        return self._frame_if_saved("chunks")

    @cached_property
    def transfers(self) -> pd.DataFrame | None:
        """A row for each copy of KV to or from a tier or a prefill replica, if there were any."""
        return self._frame_if_saved("transfers")

    @cached_property
    def scenario(self) -> dict[str, Any]:
        """The resolved scenario, as plain data that `testbed.run` takes."""
        from testbed.scenario.read import Draft, scenario_data

        if self._scenario is not None:
            return scenario_data(self._scenario)
        return Draft.of(Path(self.path or "") / "scenario.yaml").data

    def compare(self, measured: Any) -> pd.DataFrame:
        """This run's latencies beside those of measured requests, from a file or a DataFrame."""
        from testbed.results.measured import compare

        return compare(self.summary, measured)

    def _frame_if_saved(self, name: str) -> pd.DataFrame | None:
        saved = (
            (self.path / f"{name}.parquet").exists() if self.path else name in (self._tables or {})
        )
        return self._frame(name) if saved else None

    def _frame(self, name: str) -> pd.DataFrame:
        import pyarrow as pa
        import pyarrow.parquet as pq

        from testbed.results.arrow import with_all_columns

        if self.path is None:
            parts = (self._tables or {})[name]
            table = pa.concat_tables(part() if callable(part) else part for part in parts)
        else:
            path = self.path / f"{name}.parquet"
            try:
                with reading(path):
                    table = pq.ParquetFile(path).read()
            except pa.ArrowException as error:
                raise InputError(f"{path}: cannot be read: {error}") from None
            if _read_summary(self.path)["digest"] != self.summary["digest"]:
                raise InputError(f"{self.path}: another run has replaced this one; load it again")
            if missing := {*_ORDER[name], *_COLUMNS.get(name, ())} - set(table.column_names):
                raise InputError(f"{path}: has no column {min(missing)}")
            if name == "requests":
                table = with_all_columns(table)
        return table.to_pandas().sort_values(_ORDER[name], kind="stable", ignore_index=True)


def load(folder: str | os.PathLike[str]) -> Run:
    """Open a folder that `testbed run --out` wrote."""
    path = Path(folder).expanduser()
    with reading(path):
        if not path.is_dir():
            raise InputError(f"{path}: {'not a' if path.exists() else 'no such'} run folder")
        if path.name.endswith(".partial"):
            raise InputError(f"{path}: left by a run that did not finish")
        for name in RUN_FILES:
            if not (path / name).is_file():
                raise InputError(f"{path}: not a run folder: it has no {name}")
    return Run(_read_summary(path), path.absolute())


def _read_summary(folder: Path) -> dict[str, Any]:
    path = folder / "summary.json"
    text = read_text(path, limits.SCENARIO_BYTES)
    try:
        summary = json.loads(text)
        keys = flatten(summary)
    except (ValueError, RecursionError, AttributeError) as error:
        raise InputError(f"{path}:{getattr(error, 'lineno', 1)}: not a JSON object") from None
    version = summary.get("format_version")
    if version != FORMAT_VERSION:
        raise InputError(
            f"{path}: has format version {version!r:.20}, but this testbed reads {FORMAT_VERSION}; "
            "upgrade decode-testbed"
        )
    if missing := [key for key in _SUMMARY_KEYS if key not in keys]:
        raise InputError(f"{path}: has no {missing[0]}")
    return summary
