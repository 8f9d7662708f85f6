"""Times our sampler, a user's and the installed peers against one read of the logits."""

import math
import statistics
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from testbed.adapters import samplers
from testbed.core.errors import InputError
from testbed.results.benchmark_json import summed_up
from testbed.tools.bench import cells, step_cases
from testbed.tools.bench.cells import Cell
from testbed.tools.bench.clocks import Timing, clock_for
from testbed.tools.bench.entries import PEER, Entry, Unsupported, Wrong
from testbed.tools.bench.steps import Steps
from testbed.tools.bench.walks import Walks

SUITES = ("step", "variants", "grid", "standard")
_STEP_CASES = {"step": step_cases.STEP, "variants": step_cases.VARIANTS}
Record = dict[str, Any]


def suite(
    name: str,
    on_gpu: bool,
    dtypes: Sequence[str] = (),
    rows: Sequence[int] = (),
    vocabs: Sequence[int] = (),
) -> list[Cell]:
    """A suite's cells. Sizes and types that are given replace its own."""
    usual = "bfloat16" if on_gpu else "float32"
    if name in _STEP_CASES:
        batches = ([1, 16, 64, 256] if name == "step" else [1, 64, 256]) if on_gpu else [16]
        sizes = cells.grid(
            vocabs or [151_936], dtypes or [usual], rows or batches, ["zipf"], ["plain"]
        )
        found = [size._replace(filter=case) for case in _STEP_CASES[name] for size in sizes]
    elif name == "grid":
        found = cells.grid(
            vocabs or [128_256, 262_144],
            dtypes or ["bfloat16", "float32"],
            rows or ([1, 16, 64, 256, 1024] if on_gpu else [1, 16]),
            ["zipf", "flat"],
            ["k50_p90", "k1000", "p95", "plain"],
        )
        found = [cell for cell in found if cell.shape == "zipf" or cell.filter == "p95"]
    elif name == "standard":
        if rows or vocabs:
            raise InputError("the standard suite has its own sizes: drop --rows and --vocab")
        found = [cell for dtype in dtypes or [usual] for cell in cells.standard(on_gpu, dtype)]
    else:
        raise InputError(f"a suite is one of {', '.join(SUITES)}, not {name!r}")
    return [cell._replace(suite=name) for cell in found]


def measure(chosen: list[Cell], contestants: list[Entry]) -> Iterator[list[Record]]:
    """For each cell, one record a contestant. What fails is reported, and costs only itself."""
    for cell in chosen:
        trial = Steps(cell) if cell.suite in _STEP_CASES else Walks(cell)
        first, floor, records = contestants[0].sampler, math.nan, []
        clock = clock_for(first.library, first.device)
        for entry in contestants:
            timing, note = Timing([math.nan], math.nan, False), ""
            try:
                if math.isnan(floor):
                    floor = clock.read_us(trial.inputs(first.library, first.device))
                timing = trial.time(entry)
            except Unsupported:
                continue
            except Wrong as wrong:
                note = str(wrong)
            except Exception as error:
                note = f"it raised {type(error).__name__}: {error}"
            name = entry.sampler.name
            records.append(
                {"sampler": name, "role": entry.role, "version": samplers.version_of(name)}
                | cell._asdict()
                | {"shape": Path(cell.shape).stem, "device": clock.name(), "floor_us": floor}
                | {"us": statistics.median(timing.rounds_us), **timing._asdict()}
                | {"ok": not note, "note": note, "clock": clock.kind}
            )
        if records:
            yield records


def table_of(records: list[Record]) -> pd.DataFrame:
    """The columns of `testbed bench sampler --out`."""
    table = pd.DataFrame(records).drop(columns=["rounds_us", "clock"])
    return table[[*table.columns.drop("suite"), "suite"]]


def speedups(results: pd.DataFrame) -> pd.DataFrame:
    """For each suite, and each sampler that is no peer: its speed over each cell's fastest peer."""
    timed, cell = results[results.ok], ["device", *Cell._fields]
    fastest = timed[timed.role == PEER].groupby(cell).us.min().rename("peer_us").reset_index()
    beside = timed[timed.role != PEER].merge(fastest, on=cell)
    ratios = (beside.peer_us / beside.us).groupby([beside.suite, beside.sampler], sort=False)
    return ratios.agg(geometric_mean=lambda x: np.exp(np.log(x).mean()), worst="min", cells="size")


class Measured(NamedTuple):
    """A figure as `pytest --benchmark` records it."""

    benchmark: str
    subject: str
    values: list[float]  # one a round
    unit: str
    clock: str
    case: dict[str, Any]

    def row(self) -> dict[str, Any]:
        least, low, median, high = np.percentile(self.values, [0, 25, 50, 75]).tolist()
        stats = {"min": least, "median": median, "iqr": high - low, "rounds": len(self.values)}
        names = {"benchmark": self.benchmark, "subject": self.subject, "unit": self.unit}
        return names | summed_up(stats) | self.case


def figures_of(records: list[Record]) -> Iterator[Measured]:
    """The times of one cell, and the ratios to its fastest peer."""
    first, timed = records[0], [record for record in records if record["ok"]]
    name = "sampler" if first["suite"] == "standard" else f"sampler.{first['suite']}"
    case = {key: first[key] for key in Cell._fields if key != "suite"}
    clock = first["clock"]
    case["device"] = "gpu" if clock == "device" else "cpu"
    if timed:
        yield Measured(name, "floor", [timed[0]["floor_us"]], "us", clock, case)
    fastest = min((record["us"] for record in timed if record["role"] == PEER), default=None)
    for record in timed:
        subject = record["sampler"]
        yield Measured(name, subject, record["rounds_us"], "us", clock, case)
        if clock == "device" and name == "sampler":
            yield Measured("sampler.host", subject, [record["host_us"]], "us", "wall", case)
        if fastest and record["role"] != PEER:
            yield Measured(f"{name}.speedup", subject, [fastest / record["us"]], "x", clock, case)
