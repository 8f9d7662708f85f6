"""A failure that the fuzzer found, and its scenario file."""

import zlib
from itertools import count
from os.path import lexists
from pathlib import Path
from typing import Any, NamedTuple

from testbed.results.atomic import write_file, writing
from testbed.scenario.yaml_io import dump_yaml


class Finding(NamedTuple):
    seed: int
    invariant: str
    message: str
    scenario: dict[str, Any]
    known: str | None = None  # its name in the list of the engine's findings
    cause: str = ""  # what tells it from other failures of its invariant

    @property
    def kind(self) -> str:
        return self.known or f"{self.invariant} {self.cause}".strip()

    def as_yaml(self) -> str:
        """A line for each section, request and event."""
        lines = [f"# Breaks {self.invariant}; found by `testbed fuzz` at seed {self.seed}."]
        if self.known:
            lines.append(f"# It is the known finding {self.known}.")
        for key, value in self.scenario.items():
            if key == "workload":
                lines.append("workload:")
                for source, items in value.items():
                    lines += [f"  {source}:", *(f"    - {_one_line(item)}" for item in items)]
            elif key == "events":
                lines += ["events:", *(f"  - {_one_line(event)}" for event in value)]
            else:
                lines.append(_one_line({key: value})[1:-1])
        return "\n".join([*lines, ""])

    def save(self, folder: Path) -> Path:
        """Under a name from its seed and contents. A file that holds anything else is kept."""
        text = self.as_yaml().encode()
        stem = f"{self.invariant}-seed{self.seed}-{zlib.crc32(text):08x}"
        stem = f"known-{stem}" if self.known else stem
        paths = (folder / f"{stem}{f'-{n}' if n else ''}.yaml" for n in count())
        with writing(folder):
            path = next(
                p for p in paths if not lexists(p) or (p.is_file() and p.read_bytes() == text)
            )
        if not path.exists():
            write_file(path, text)
        return path


def _one_line(value: Any) -> str:
    return dump_yaml(value, one_line=True).strip()
