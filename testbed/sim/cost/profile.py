"""A profile as LLMServingSim publishes it: `meta.yaml` above a folder `tpN` for N GPUs."""

import re
from pathlib import Path
from typing import Any, NamedTuple

from testbed.core.errors import InputError
from testbed.scenario import limits
from testbed.scenario.cost_schema import Tables
from testbed.scenario.yaml_io import parse_yaml
from testbed.traces.text import read_text

_FOR_GPUS = re.compile(r"tp([1-9][0-9]{0,3})")


def meta_path(folder: Path) -> Path:
    above = _FOR_GPUS.fullmatch(folder.name) and not (folder / "meta.yaml").exists()
    return (folder.parent if above else folder) / "meta.yaml"


class Profile(NamedTuple):
    folder: Path  # of the tables
    gpus: int

    @classmethod
    def of(cls, section: Tables) -> "Profile":
        folder, gpus = Path(section.path), section.tensor_parallel
        if not (folder / "dense.csv").exists() and any(folder.glob("tp[0-9]*")):
            folder /= f"tp{gpus or 1}"
        named = _FOR_GPUS.fullmatch(folder.name)
        if named and gpus not in (None, int(named[1])):
            raise InputError(
                f"cost.tensor_parallel is {gpus}, but the tables are those of {folder}"
            )
        return cls(folder, gpus or (int(named[1]) if named else 1))

    def meta(self) -> tuple[Path, dict[str, Any]]:
        """`meta.yaml` and what it holds, which is nothing if there is no such file."""
        path = meta_path(self.folder)
        if not path.exists():
            return path, {}
        data = parse_yaml(read_text(path, limits.SCENARIO_BYTES), str(path)).data
        if not isinstance(data, dict):
            raise InputError(f"{path}: should be a mapping of keys to values")
        return path, data

    def skew(self) -> float | None:
        """The profile's pooled `alpha` for decodes of uneven contexts, if it measured one."""
        path, meta = self.meta()
        fit = meta.get("skew_fit")
        if not isinstance(fit, dict) or not fit.get("enabled"):
            return None
        by_gpus = fit.get("per_tp")
        if isinstance(by_gpus, dict):
            fit = by_gpus.get(self.gpus) or by_gpus.get(str(self.gpus)) or fit
        alpha = fit.get("alpha_default") if isinstance(fit, dict) else fit
        if alpha is not None and not (isinstance(alpha, int | float) and -1 <= alpha <= 1):
            raise InputError(f"{path}: alpha_default should be from -1 to 1, not {alpha!r:.60}")
        return alpha
