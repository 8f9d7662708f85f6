"""Takes the files that a scenario reads to workers that do not share our disk."""

import hashlib
import io
import os
import pickle
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import cloudpickle

from testbed.core.errors import InputError
from testbed.core.plugins import PASSED
from testbed.scenario.read import named_paths, plain_copy
from testbed.scenario.schema import Scenario
from testbed.sim.cost.profile import meta_path
from testbed.tools.sweep.code import CodeFingerprints
from testbed.traces.tables import frame_to_arrow
from testbed.traces.text import reading

_READ_FROM_FOLDERS = (
    *("dense.csv", "per_sequence.csv", "attention.csv", "moe.csv", "linear_attention.csv"),
    *("skew_fit.csv", "meta.yaml", "config.json", "hf_quant_config.json"),
)

Contents = dict[str, bytes]  # a file's bytes under "", or a folder's by name


class SweepInputs:
    """Fingerprints each input once, and keeps its bytes for remote workers."""

    def __init__(self, remote: bool) -> None:
        self.contents: dict[str, Contents] = {}
        self._remote = remote
        self._fingerprints: dict[str | int, str] = {}
        self._code = CodeFingerprints()

    def code(self, scenario: Scenario) -> str:
        """A fingerprint of what is loaded and never shipped: plug-ins, engine and local models."""
        names = [name.rpartition("=")[2] for name in scenario.plugins()]
        names += [] if scenario.engine.kind == "builtin" else [scenario.engine.kind]
        trace = scenario.workload.trace
        local = [getattr(scenario.model, "name", None), trace and trace.tokenizer]
        paths = [path for name in local if name for path in (Path(name), *Path(name).glob("*"))]
        stamps = [(path.name, path.stat().st_mtime_ns) for path in paths if path.is_file()]
        return self._code.of(names) + repr(sorted(stamps))

    def pack(self, data: dict[str, Any]) -> dict[str, Any]:
        """A copy with fingerprints for paths. In `data` itself, what is shipped gets them too."""
        by_contents = plain_copy(data)
        for (section, key), (copy, _) in zip(
            named_paths(data), named_paths(by_contents), strict=True
        ):
            source = section[key]
            identity = source if isinstance(source, str) else id(source)
            if identity not in self._fingerprints:
                self._fingerprints[identity] = self._take(source)
            copy[key] = fingerprint = self._fingerprints[identity]
            if fingerprint in self.contents:
                section[key] = f"/{fingerprint}"
        return by_contents

    def _take(self, source: Any) -> str:
        digest, contents = hashlib.sha256(), {}
        if isinstance(source, str):
            for name, path in _files(Path(source)).items():
                with reading(path), path.open("rb") as file:
                    if not path.is_file():
                        raise InputError(f"{path}: a sweep needs a file, not a stream")
                    digest.update(hashlib.file_digest(file, "sha256").digest())
                    if self._remote:
                        contents[name] = path.read_bytes()
        else:
            import pyarrow.parquet as pq

            buffer = io.BytesIO()
            pq.write_table(frame_to_arrow(source), buffer)
            contents[""] = buffer.getvalue()
            digest.update(contents[""])
        if contents:
            self.contents[digest.hexdigest()] = contents
        return digest.hexdigest()


def _files(path: Path) -> dict[str, Path]:
    """What is read for a path, by the name that it has on a worker."""
    if path.name == "config.json" and path.with_name("hf_quant_config.json").exists():
        path = path.parent
    inside = {name: path / name for name in _READ_FROM_FOLDERS if os.path.exists(path / name)}
    if "dense.csv" in inside and (meta := meta_path(path)).exists():
        inside["meta.yaml"] = meta
    return inside or {"": path}


def passed_classes(scenario: Scenario) -> bytes:
    """Those that a script or a notebook has put in the scenario, which no worker could import."""
    classes = {str(name): PASSED[name] for name in scenario.plugins() if name in PASSED}
    try:
        return cloudpickle.dumps(classes)
    except (pickle.PicklingError, TypeError) as error:
        raise InputError(f"{', '.join(classes)} cannot be sent to a worker: {error}") from None


@contextmanager
def unpacked(data: dict[str, Any], inputs: Mapping[str, Contents]) -> Iterator[None]:
    """On a worker: write a scenario's inputs to a temporary folder, and point `data` at them."""
    with tempfile.TemporaryDirectory(prefix="testbed-") as folder:
        for section, key in named_paths(data):
            fingerprint = section[key].removeprefix("/")
            for name, content in inputs.get(fingerprint, {}).items():
                section[key] = str(Path(folder, fingerprint))
                path = Path(folder, fingerprint, name)
                path.parent.mkdir(exist_ok=True)
                path.write_bytes(content)
        yield
