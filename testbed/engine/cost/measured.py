"""Curves and grids from files of measured kernel times."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from testbed.core.errors import InputError
from testbed.engine.cost.model import Curve, Grid, add_curves, along
from testbed.scenario.columns import CountColumn, NumberColumn
from testbed.scenario.cost_schema import SamplerCost
from testbed.scenario.tables import Table, Wanted

_ONCE_A_STEP = {"embedding", "final_layernorm"}
_ATTENTION_AXES = ("prefill_chunk", "kv_prefill", "n_decode", "kv_decode")
_MOST_GRID_POINTS = 10_000_000

Points = dict[tuple[Any, ...], float]  # (labels..., sizes...) -> nanoseconds


def read_tables(folder: Path, layers: int, sampler: Curve | None) -> tuple[Curve, Curve, Grid]:
    """Whole-model times by tokens, by sequences and for attention."""
    dense = []
    for name, curve in _curves(folder / "dense.csv", "tokens").items():
        calls = 1 if name in _ONCE_A_STEP else layers * (2 if name == "layernorm" else 1)
        dense.append(Curve(curve.sizes, calls * np.asarray(curve.times_ns)))
    per_sequence = _curves(folder / "per_sequence.csv", "sequences")
    if sampler:
        per_sequence["sampler"] = sampler
    axes, times = _attention(folder / "attention.csv")
    return add_curves(*dense), add_curves(*per_sequence.values()), Grid(axes, layers * times)


def read_sampler_times(spec: SamplerCost) -> Curve:
    """The one series that `where` picks, over the number of rows."""
    path, wanted = Path(spec.path), tuple(map(_label, spec.where.values()))
    rows = _rows(path, list(spec.where), ["rows"], ["time_us", "us", "median_us"], only=wanted)
    if not rows:
        raise InputError(f"{path}: no row has {spec.where}")
    times: dict[int, float] = {}
    for (*_, size), time_ns in rows:
        if size in times:
            raise InputError(
                f"{path}: more than one time for {size} rows; "
                "pick one series with `cost.sampler.where`, by the file's other columns"
            )
        times[size] = time_ns
    return _curve(times)


def _label(cell: object) -> str:
    text = str(cell).strip().lower()
    try:
        return str(float(text))
    except ValueError:
        return text


def _rows(
    path: Path,
    labels: Sequence[str],
    sizes: Sequence[str],
    time_names: Sequence[str] = ("time_us",),
    only: tuple[str, ...] | None = None,
) -> list[tuple[tuple[Any, ...], float]]:
    wanted = {name: Wanted([name]) for name in (*labels, *sizes)} | {"time": Wanted(time_names)}
    counters, timer, found = [CountColumn(name) for name in sizes], NumberColumn("time"), []
    for batch in Table(path, wanted):
        names = [
            tuple(_label(batch.columns[label][row]) for label in labels)
            for row in range(len(batch.numbers))
        ]
        if only is not None:
            batch = batch.only([row for row, name in enumerate(names) if name == only])
            names = [only] * len(batch.numbers)
        if not names:
            continue
        columns = [counter.counts(batch).tolist() for counter in counters]
        for row, time_us in enumerate(timer.decimals(batch)):
            if not 0 <= time_us <= 10**9:
                batch.fail(row, "time", "should be from 0 to 1e9 microseconds")
            found.append(
                ((*names[row], *(column[row] for column in columns)), float(time_us * 1000))
            )
    return found


def _points(path: Path, labels: Sequence[str], sizes: Sequence[str]) -> Points:
    """A point that was measured more than once gets the mean."""
    repeats = defaultdict(list)
    for key, time_ns in _rows(path, labels, sizes):
        repeats[key].append(time_ns)
    if not repeats:
        raise InputError(f"{path}: has no rows")
    return {key: sum(sorted(times)) / len(times) for key, times in sorted(repeats.items())}


def _curves(path: Path, size: str) -> dict[str, Curve]:
    layers: dict[str, dict[int, float]] = defaultdict(dict)
    for (layer, count), time_ns in _points(path, ["layer"], [size]).items():
        layers[layer][count] = time_ns
    return {layer: _curve(times) for layer, times in layers.items()}


def _curve(times: dict[Any, float]) -> Curve:
    """Beyond the largest size, time grows as it did over the upper half of the sizes.

    The last two points alone lie so close together that their noise would set the slope.
    """
    sizes = sorted(times)
    if len(sizes) == 1:
        return Curve([0, 1], [times[sizes[0]]] * 2)
    last = sizes[-1]
    half = max([size for size in sizes if size <= last / 2], default=sizes[0])
    slope = max(times[last] - times[half], 0) / (last - half)
    return Curve([*sizes, 2 * last], [*map(times.__getitem__, sizes), times[last] + slope * last])


def _attention(path: Path) -> tuple[list[NDArray[np.float64]], NDArray[np.float64]]:
    """A full grid. Profiles leave out points that no step can reach, or that do not fit."""
    points = _points(path, [], _ATTENTION_AXES)
    coordinates = np.array(list(points), np.float64).T
    axes = [np.unique([0, *values, max(values.max(), 1)]) for values in coordinates]
    if np.prod([float(len(axis)) for axis in axes]) > _MOST_GRID_POINTS:
        raise InputError(f"{path}: its sizes span a grid of over {_MOST_GRID_POINTS:,} points")
    grid = np.full([len(axis) for axis in axes], np.nan)
    grid[tuple(map(np.searchsorted, axes, coordinates))] = list(points.values())
    grid[0, 0, 0, 0] = 0
    for axis in (3, 1, 2, 0):  # contexts first, as time is most nearly straight along them
        lines = np.moveaxis(grid, axis, -1)
        missing = np.isnan(lines)
        for index in zip(*np.nonzero(missing.any(-1) & ~missing.all(-1)), strict=True):
            known = ~missing[index]
            curve = _curve(dict(zip(axes[axis][known], lines[index][known], strict=True)))
            lines[index][~known] = along(curve, axes[axis][~known])
    return axes, grid
