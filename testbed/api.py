"""`testbed.run`, `testbed.load` and `testbed.sweep`."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from testbed.results.run import Run, load
from testbed.scenario.overrides import Overrides
from testbed.scenario.read import Draft, Source

if TYPE_CHECKING:
    import pandas as pd

__all__ = ["Run", "load", "run", "sweep"]


def run(
    scenario: Source,
    backend: str = "auto",
    overrides: Overrides | None = None,
    out: str | os.PathLike[str] | None = None,
    *,
    trace: Any = None,
    engine: str | None = None,
    allow_plugins: bool = False,
) -> Run:
    """Run a scenario: a bundled one's name, the path of a YAML file, or a dict.

    `overrides` maps dotted keys to values. `trace`, a path or a DataFrame, takes the place of the
    scenario's trace, or else of its workload. With `out` the results stream to that folder;
    otherwise they stay in memory. `engine` is `builtin`, `vllm` or `sglang`.

    Raises `InputError` for bad input and `InvariantError` if an invariant breaks. What the
    scenario expects and the run does not show is listed in `summary["unmet"]`.
    """
    from testbed.simulate import simulate

    draft = Draft.of(scenario, trace).changed(overrides).with_engine(engine)
    return simulate(draft.validate(allow_plugins), backend, out)


def sweep(
    scenario: Source,
    vary: Mapping[str, Iterable[Any]] | Iterable[str] | None = None,
    *,
    seeds: int | Iterable[int] | None = None,
    out: str | os.PathLike[str] | None = None,
    backend: str = "auto",
    overrides: Overrides | None = None,
    trace: Any = None,
    workers: int | None = None,
    scheduler: str | None = None,
    search: str | None = None,
    limits: Mapping[str, Any] | Iterable[str] | None = None,
    between: Sequence[float] | None = None,
    engine: str | None = None,
    allow_plugins: bool = False,
) -> pd.DataFrame:
    """Run every combination of the values in `vary`, and return a row for each.

    `seeds` is a list, or a count from the scenario's own seed; figures are means over them, with
    95% confidence intervals. Runs go to `workers` local processes, or to the Dask `scheduler` at
    that address. With `out`, a second call runs only what the first did not finish. A run that
    fails is counted in `failed` and explained in `error`.

    `search="rate"` finds the highest request rate, `"pool"` the smallest pool, and `"replicas"`
    the fewest replicas that keep within `limits`, such as `{"ttft_ms.p99": 200}`.
    """
    from testbed.tools.sweep import Sweep

    planned = Sweep(
        Draft.of(scenario, trace).changed(overrides).with_engine(engine),
        vary,
        seeds,
        backend=backend,
        search=search,
        limits=limits,
        between=between,
        allow_plugins=allow_plugins,
    )
    return planned.run(out, workers, scheduler)
