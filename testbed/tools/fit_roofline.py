"""Fits the roofline's constants: `python -m testbed.tools.fit_roofline FOLDER`.

The folder holds `servers.csv`, with a row for each closed-loop measurement, and the `configs/`
that it names. The fit needs SciPy.
"""

import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from testbed.core.pool import ONE_A_STEP
from testbed.scenario.cost_schema import Roofline
from testbed.scenario.deployment import Deployment
from testbed.sim.cost.curves import Floats
from testbed.sim.cost.model import Cost, Ints
from testbed.sim.cost.roofline import FITTED, Constants, roofline_kernels

STEP_TOKENS = 8192
WAVES = 4  # requests that each client sends
_EFFICIENCIES = ("compute_efficiency", "memory_efficiency")
_SHARES = (*_EFFICIENCIES, "expert_read_share", "link_efficiency")
_SOFT_ERROR = 0.02  # beyond it an error counts by its size and not its square, as in a median

Values = Mapping[str, float]


class Step(NamedTuple):
    weight: float  # in the mean time per output token
    starts: Ints
    counts: Ints


def cost_section(folder: Path, row: Any) -> dict[str, Any]:
    """The source gives no KV type, so it is taken to be fp8 where the weights are."""
    return {
        "gpu": row.gpu,
        "model": str(folder / "configs" / f"{row.config}.json"),
        "tensor_parallel": row.tensor_parallel,
        "weights": row.precision,
        "kv": "fp8" if row.precision == "fp8" else "bf16",
    }


class Servers:
    """In a closed loop the batches do not depend on how long steps take.

    So they are worked out once, and each trial of the constants only prices them.
    """

    def __init__(self, folder: Path) -> None:
        self.rows = pd.read_csv(folder / "servers.csv")
        self._steps: dict[Roofline, list[tuple[int, Step]]] = defaultdict(list)
        self._deployment = cache(Deployment.of)
        for at, row in enumerate(self.rows.itertuples()):
            section = Roofline(**cost_section(folder, row))
            room = self._deployment(section).tokens_that_fit(row.concurrency)
            fit = int(room / (row.prompt_len + 0.75 * row.output_len)) or row.concurrency
            steps = _typical_steps(min(fit, row.concurrency), row.prompt_len, row.output_len)
            self._steps[section] += [(at, step) for step in steps]

    def errors(self, values: Values) -> Floats:
        """Of each row's time per output token, as a share of the measured one."""
        constants = Constants(*(values[name] for name in Constants._fields))
        times_ns, end = np.zeros(len(self.rows)), np.zeros(1, np.int64)
        for section, steps in self._steps.items():
            tried = section.model_copy(update={name: values[name] for name in _EFFICIENCIES})
            kernels = roofline_kernels(tried, self._deployment(section), constants=constants)
            cost = Cost(kernels, section.overhead_ms * 1e6)
            for at, (weight, starts, counts) in steps:
                cost.time_span(ONE_A_STEP, starts, counts, 0, 0, end)
                times_ns[at] += weight * end.item()
        return times_ns / 1e6 / self.rows["tpot_ms"].to_numpy() - 1

    def fit(self, rows: Any = slice(None)) -> Values:
        from scipy.optimize import least_squares

        start = current_values()
        found = least_squares(
            lambda values: np.log1p(self.errors(dict(zip(start, values, strict=True))))[rows],
            list(start.values()),
            bounds=(0.001, [1 if name in _SHARES else np.inf for name in start]),
            x_scale=list(start.values()),
            diff_step=1e-3,
            ftol=1e-4,
            loss="soft_l1",
            f_scale=_SOFT_ERROR,
        )
        return dict(zip(start, found.x.tolist(), strict=True))

    def errors_left_out(self) -> Floats:
        """Each model's errors under constants that were fitted to the other models alone."""
        errors = np.zeros(len(self.rows))
        for model in self.rows["config"].unique():
            own = (self.rows["config"] == model).to_numpy()
            errors[own] = self.errors(self.fit(~own))[own]
        return errors


def current_values() -> Values:
    return {name: getattr(Roofline(), name) for name in _EFFICIENCIES} | FITTED._asdict()


def _closed_loop(clients: int, prompt: int, output: int) -> Iterator[Step]:
    """Every step with decodes. A run of steps with nothing else is given by its middle one."""
    unsent, computed = clients * WAVES, np.zeros(0, np.int32)
    while unsent or len(computed):
        new = min(unsent, clients - len(computed))
        unsent, computed = unsent - new, np.append(computed, np.zeros(new, np.int32))
        wanted = np.maximum(prompt - computed, 1)
        counts = np.diff(np.minimum(np.cumsum(wanted), STEP_TOKENS), prepend=0).astype(np.int32)
        decodes, rows = int((computed >= prompt).sum()), int((counts > 0).sum())
        steps = prompt + output - 1 - int(computed[0]) if decodes == len(computed) else 1
        if decodes:
            weight = decodes * steps / (clients * WAVES * (output - 1))
            yield Step(weight, computed[:rows] + steps // 2, counts[:rows])
        computed = computed + counts * steps
        computed = computed[computed < prompt + output - 1]


@cache
def _typical_steps(clients: int, prompt: int, output: int) -> list[Step]:
    """Of the steps with about as many tokens, the one of median context stands for all."""
    alike = defaultdict(list)
    for step in _closed_loop(clients, prompt, output):
        alike[int(step.counts.sum()) // 32].append(step)
    typical = []
    for steps in alike.values():
        steps.sort(key=lambda step: int(step.starts.sum()))
        weights = np.cumsum([step.weight for step in steps])
        middle = steps[int(np.searchsorted(weights, weights[-1] / 2))]
        typical.append(middle._replace(weight=weights[-1]))
    return typical


def main(folder: Path) -> None:
    servers = Servers(folder)
    values = servers.fit()
    for name, value in values.items():
        print(f"{name:<20}{value:.3g}")
    errors = {"current": servers.errors(current_values()), "fitted": servers.errors(values)}
    sizes = 100 * pd.DataFrame(errors | {"left out": servers.errors_left_out()}).abs()
    table = sizes.groupby(servers.rows["config"]).median()
    table.loc["all"] = sizes.median()
    print(f"\nMedian error of TPOT in percent\n{table.round(1).rename_axis(None).to_string()}")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(Path(sys.argv[1]))
