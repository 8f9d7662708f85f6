"""A failure that the fuzzer found, and its scenario file."""

import zlib
from pathlib import Path
from typing import Any, NamedTuple

from testbed.results.atomic import write_file
from testbed.scenario.yaml_io import dump_yaml


class Finding(NamedTuple):
    seed: int
    invariant: str
    message: str
    scenario: dict[str, Any]

    def as_yaml(self) -> str:
        """A line for each section, request and event."""
        lines = [f"# Breaks {self.invariant}; found by `testbed fuzz` at seed {self.seed}."]
        for key, value in self.scenario.items():
            if key == "workload":
                lines += ["workload:", "  requests:"]
                lines += [f"    - {_one_line(request)}" for request in value["requests"]]
            elif key == "events":
                lines += ["events:", *(f"  - {_one_line(event)}" for event in value)]
            else:
                lines.append(_one_line({key: value})[1:-1])
        return "\n".join([*lines, ""])

    def save(self, folder: Path) -> Path:
        """Named by its seed and contents, so that it replaces no other finding."""
        text = self.as_yaml()
        path = folder / f"{self.invariant}-seed{self.seed}-{zlib.crc32(text.encode()):08x}.yaml"
        write_file(path, text)
        return path


def _one_line(value: Any) -> str:
    return dump_yaml(value, one_line=True).strip()
