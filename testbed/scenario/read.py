"""From a name, a file or a dict to a validated scenario, and back to plain data."""

import difflib
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from testbed.core.arguments import nearest
from testbed.core.errors import InputError
from testbed.core.plugins import PASSED, name_for
from testbed.scenario import limits, presets
from testbed.scenario.fields import Place
from testbed.scenario.overrides import Overrides, as_pairs, override
from testbed.scenario.problems import explain
from testbed.scenario.schema import HfModel, Scenario
from testbed.scenario.sizing import SizeError, deployment_problems, in_blocks
from testbed.scenario.vocabulary import tokens_outside
from testbed.scenario.yaml_io import parse_yaml
from testbed.traces.text import read_text, reading

Source = str | os.PathLike[str] | Mapping[str, Any] | Scenario

_PATHS = (("workload", "trace", "path"), ("cost", "path"), ("cost", "sampler", "path"))
_PRESETS_OR_PATHS = (("cost", "model"), ("pool", "model"))
_MOST_PROBLEMS = 10


def bundled_scenarios() -> dict[str, Path]:
    package = Path(__file__).parents[1]
    folder = (
        package / "scenarios" if (package / "scenarios").is_dir() else package.parent / "scenarios"
    )
    paths = sorted(folder.rglob("*.yaml"))
    return {path.relative_to(folder).with_suffix("").as_posix(): path for path in paths}


def read_scenario(
    source: Source,
    overrides: Overrides | None = None,
    *,
    trace: Any = None,
    allow_plugins: bool = False,
) -> Scenario:
    """Paths in the result are absolute, and pools and tiers have a number of blocks."""
    return Draft.of(source, trace).changed(overrides).validate(allow_plugins)


def scenario_data(scenario: Scenario) -> dict[str, Any]:
    """Plain data with the settings' defaults written out, so that it outlives a change of them."""
    parts = {"workload", "events"}
    data = scenario.model_dump(exclude_none=True, exclude=parts)
    data |= scenario.model_dump(exclude_none=True, exclude_unset=True, include=parts)
    first = ("version", "description", "seed", "model", "pool", "scheduler", "cost", "sampling")
    return plain_copy({key: data[key] for key in first if key in data} | data)


@dataclass
class Draft:
    """A scenario's data before validation, with where each part of it came from."""

    data: dict[str, Any]
    file: str | None = None
    lines: dict[Place, int] = field(default_factory=dict)
    overridden: tuple[Place, ...] = ()

    @classmethod
    def of(cls, source: Source, trace: Any = None) -> "Draft":
        """`trace` takes the place of the scenario's trace, or else of its workload."""
        draft = cls._read(source)
        if trace is not None:
            draft._use_trace(trace)
        return draft

    @classmethod
    def _read(cls, source: Source) -> "Draft":
        if isinstance(source, Scenario):
            return cls(scenario_data(source))
        if isinstance(source, Mapping):
            return cls(plain_copy(source))
        if not isinstance(source, str | os.PathLike):
            raise TypeError(f"a scenario is a name, a path or a dict, not {type(source).__name__}")
        path = _find(os.fspath(source))
        data, lines, holders = parse_yaml(read_text(path, limits.SCENARIO_BYTES), str(path))
        if not isinstance(data, dict):
            what = "is empty" if data is None else "should be a mapping with a `workload` section"
            raise InputError(f"{path}:1: the scenario {what}")
        for key in data.keys() - Scenario.model_fields.keys():
            misspelt = difflib.get_close_matches(key, Scenario.model_fields, cutoff=0.8)
            if key.startswith(("x-", "$schema")) or (key in holders and not misspelt):
                del data[key]
        _anchor_paths(data, path.parent)
        return cls(data, str(path), lines)

    def _use_trace(self, trace: Any) -> None:
        workload = self.data.get("workload")
        if isinstance(workload, dict) and workload.get("trace") is not None:
            override(self.data, "workload.trace.path", plain_copy(trace))
        else:
            self.data["workload"] = {"trace": {"path": plain_copy(trace)}}
            self.data.pop("description", None)
        self.data.pop("expect", None)  # it spoke of other requests

    def changed(self, overrides: Overrides | None) -> "Draft":
        data = plain_copy(self.data)
        places = [override(data, key, plain_copy(value)) for key, value in as_pairs(overrides)]
        _anchor_paths(data, Path())
        return Draft(data, self.file, self.lines, (*self.overridden, *places))

    def with_engine(self, kind: str | None) -> "Draft":
        return self.changed({"engine.kind": kind}) if kind is not None else self

    def validate(self, allow_plugins: bool) -> Scenario:
        try:
            scenario = Scenario.model_validate(self.data)
        except ValidationError as error:
            raise self._error(explain(error, self.data)) from None
        if problems := list(_problems(scenario)):
            raise self._error(problems)
        if not allow_plugins and (names := [n for n in scenario.plugins() if n not in PASSED]):
            raise InputError(
                f"{self.file or 'the scenario'} names the plug-in {names[0]}, which runs code. If "
                "you trust it, pass --allow-plugins (in Python, allow_plugins=True)"
            )
        try:
            scenario = in_blocks(scenario)
        except SizeError as error:
            raise self._error([(error.place, error.problem)]) from None
        pool, replicas = scenario.pool, scenario.replicas.count + scenario.replicas.prefill
        if (blocks := replicas * pool.num_blocks) > (most := limits.most_blocks(pool.block_size)):
            problem = f"their pools have {blocks:,} blocks in all, but the limit is {most:,}"
            raise self._error([(("replicas",), problem)])
        return scenario

    def _error(self, problems: list[tuple[Place, str]]) -> InputError:
        lines = [self._describe(*problem) for problem in problems[:_MOST_PROBLEMS]]
        if len(problems) > _MOST_PROBLEMS:
            lines.append(f"and {len(problems) - _MOST_PROBLEMS} more")
        return InputError("\n".join(lines))

    def _describe(self, place: Place, problem: str) -> str:
        key = ".".join(f"{part!s:.60}" for part in place) or "the scenario"
        known = place
        while known and known not in self.lines:
            known = known[:-1]
        within = any(place[: len(changed)] == changed for changed in self.overridden)
        if within or (known != place and any(c[: len(place)] == place for c in self.overridden)):
            return f"override {key}: {problem}"
        where = f"{self.file}:{self.lines[known]}: " if self.file else ""
        return f"{where}{key}: {problem}"


def _find(name: str) -> Path:
    path = Path(os.path.expanduser(name.replace("\0", "?")))
    with reading(path):
        if (path / "scenario.yaml").is_file() and name not in bundled_scenarios():
            return path / "scenario.yaml"
        if path.exists() and not path.is_dir():
            return path
    bundled = bundled_scenarios()
    wanted = name.removesuffix(".yaml").removeprefix("scenarios/")
    if name in bundled or (name.startswith("scenarios/") and wanted in bundled):
        return bundled[wanted]
    hint = "" if path.is_absolute() else nearest(wanted, bundled)
    raise InputError(f"{name}: no such file or bundled scenario{hint}")


def _problems(scenario: Scenario) -> Iterator[tuple[Place, str]]:
    """What the schema cannot see, because it spans sections or lies in other files."""
    if not isinstance(scenario.model, HfModel):
        yield from tokens_outside(scenario, scenario.model.vocab_size)
    yield from deployment_problems(scenario)


def _anchor_paths(data: dict[str, Any], folder: Path) -> None:
    workload = data.get("workload")
    if isinstance(workload, dict) and not isinstance(workload.get("trace"), dict | None):
        workload["trace"] = {"path": workload["trace"]}
    trace = workload.get("trace") if isinstance(workload, dict) else None
    if trace and isinstance(name := trace.get("tokenizer"), str) and os.path.exists(folder / name):
        trace["tokenizer"] = str((folder / name).absolute())  # or else it is a name on the hub
    for section, key in named_paths(data):
        if isinstance(name := section[key], str):
            path = folder / os.path.expanduser(name.replace("\0", "?"))
            if "\\" in name and not os.path.exists(path):  # written on Windows
                path = folder / name.replace("\\", "/")
            section[key] = str(path.absolute())


def named_paths(data: dict[str, Any]) -> Iterator[tuple[dict[str, Any], str]]:
    """Each mapping and key that names a file or a folder to read, or holds a DataFrame."""
    for place in (*_PATHS, *_PRESETS_OR_PATHS):
        section: Any = data
        for key in place[:-1]:
            section = section.get(key) if isinstance(section, dict) else None
        name = section.get(place[-1]) if isinstance(section, dict) else None
        is_path = isinstance(name, str) and name and (place in _PATHS or presets.names_file(name))
        if is_path or hasattr(name, "columns"):
            yield section, place[-1]


def plain_copy(value: Any, depth: int = 0) -> Any:
    """A copy made of dicts, lists and Python scalars. A DataFrame is left as it is."""
    if depth > limits.SCENARIO_DEPTH:
        raise InputError(f"the scenario is nested deeper than the limit of {limits.SCENARIO_DEPTH}")
    if isinstance(value, type):
        return name_for(value)
    if isinstance(value, str | os.PathLike):
        return "".join(os.fspath(value))
    if isinstance(value, Mapping):
        return {plain_copy(key): plain_copy(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple | set | frozenset | range):
        return [plain_copy(item, depth + 1) for item in value]
    return value.tolist() if hasattr(value, "tolist") else value
