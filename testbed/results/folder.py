"""Writes a run's folder under a hidden name, and gives it its own name only once it is whole."""

import json
import os
import shutil
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

import pyarrow as pa
import pyarrow.parquet as pq

from testbed.core.errors import InputError
from testbed.core.overwriting import Made, names_in, writing
from testbed.results.atomic import partial_name, swap_folders, sync
from testbed.results.run import RUN_FILES
from testbed.scenario.read import scenario_data
from testbed.scenario.schema import Scenario
from testbed.scenario.yaml_io import dump_yaml
from testbed.traces.tables import frame_to_arrow

_TRACE = "workload.parquet"  # only for a trace that was given as a DataFrame
_ROW_GROUP_BYTES = 8 * 2**20


class RunFolder:
    def __init__(self, out: str | os.PathLike[str]) -> None:
        self._named = Path(out)
        with writing(self._named):
            self.path = self._named.expanduser().resolve()
            self._check_target()
        self._partial = partial_name(self.path)
        self._writers: dict[str, pq.ParquetWriter] = {}
        self._pending: dict[str, list[pa.Table]] = defaultdict(list)
        self._pending_bytes: dict[str, int] = defaultdict(int)

    def __enter__(self) -> Self:
        with writing(self._named):
            self._partial.mkdir(parents=True)
        return self

    def __exit__(self, *_: object) -> None:
        for writer in self._writers.values():
            with suppress(OSError, pa.ArrowException):
                writer.close()
            writer.is_open = False  # or it would try again, noisily, when it is collected
        shutil.rmtree(self._partial, ignore_errors=True)

    def add(self, name: str, table: pa.Table) -> None:
        self._pending[name].append(table)
        self._pending_bytes[name] += table.nbytes
        if self._pending_bytes[name] >= _ROW_GROUP_BYTES:
            with writing(self._named):
                self._flush(name)

    def commit(self, scenario: Scenario, summary: dict[str, Any]) -> None:
        with writing(self._named):
            for name in list(self._pending):
                self._flush(name)
            for writer in self._writers.values():
                writer.close()
            self._write_scenario(scenario)
            (self._partial / "summary.json").write_text(json.dumps(summary, indent=2) + "\n")
            for path in (*self._partial.iterdir(), self._partial):
                sync(path)
            self._check_target()
            if self.path.exists():
                swap_folders(self._partial, self.path)
            else:
                self._partial.rename(self.path)
            sync(self.path.parent)

    def _check_target(self) -> None:
        """Only an empty folder, or an earlier run with nothing else in it, may be replaced."""
        if not self.path.exists():
            return
        if not self.path.is_dir():
            raise InputError(f"{self._named}: is a file; name a folder for the run")
        if self.path == Path.cwd().resolve() or os.path.ismount(self.path):
            raise InputError(f"{self._named}: cannot be replaced; name a new folder inside it")
        names = names_in(self.path)
        if others := names - self._earlier_run(names):
            raise InputError(
                f"{self._named}: holds {min(others)}, which a run would replace; name a new folder"
            )

    def _earlier_run(self, names: set[str]) -> set[str]:
        """The files in the folder that an earlier run made."""
        if not names.issuperset(RUN_FILES) or not Made.SUMMARY.recognises(self.path / RUN_FILES[0]):
            return set()
        ours = set(RUN_FILES)
        if Made.CHUNK_TABLE.recognises(self.path / "chunks.parquet"):
            ours.add("chunks.parquet")
        if Made.TRANSFER_TABLE.recognises(self.path / "transfers.parquet"):
            ours.add("transfers.parquet")
        if f"path: {_TRACE}".encode() in (self.path / "scenario.yaml").read_bytes():
            ours.add(_TRACE)
        return ours

    def _flush(self, name: str) -> None:
        table = pa.concat_tables(self._pending.pop(name))
        self._pending_bytes[name] = 0
        if name not in self._writers:
            self._writers[name] = pq.ParquetWriter(
                str(self._partial / f"{name}.parquet"),
                table.schema,
                use_dictionary=False,
                write_statistics=False,
            )
        self._writers[name].write_table(table)

    def _write_scenario(self, scenario: Scenario) -> None:
        data = scenario_data(scenario)
        trace = data["workload"].get("trace")
        if trace and not isinstance(trace["path"], str):
            pq.write_table(frame_to_arrow(trace["path"]), self._partial / _TRACE)
            trace["path"] = _TRACE
        elif trace and Path(trace["path"]).resolve() == self.path / _TRACE:
            shutil.copy(trace["path"], self._partial)
            trace["path"] = _TRACE
        (self._partial / "scenario.yaml").write_text(dump_yaml(data))
