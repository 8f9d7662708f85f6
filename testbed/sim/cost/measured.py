"""Curves and grids from files of measured kernel times."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from testbed.core.errors import InputError
from testbed.scenario import limits
from testbed.scenario.cost_schema import SamplerCost
from testbed.sim.cost.curves import Curve, Grid, add_curves, along
from testbed.traces.columns import CountColumn, NumberColumn
from testbed.traces.tables import Batch, Table, Wanted

_ONCE_A_STEP = {"embedding", "final_layernorm"}
_BESIDE_THE_MLP = {*_ONCE_A_STEP, "layernorm", "qkv_proj", "qk_norm", "rotary_emb", "o_proj"}
_MOST_GRID_POINTS = 10_000_000

Points = dict[tuple[Any, ...], float]  # (labels..., sizes...) -> nanoseconds


def read_tables(
    folder: Path, layers: int, sampler: Curve | None, decode_tokens: int, version: int
) -> tuple[Curve, Curve, Grid]:
    """Whole-model times by tokens, by sequences and for attention."""
    if (folder / "moe.csv").exists():
        raise InputError(f"{folder / 'moe.csv'}: the times of expert layers are not modelled")
    dense, by_layer = [], _curves(folder / "dense.csv", "tokens")
    if version > 1:  # stored runs must replay, even where they left layers out
        _refuse_a_part_of_a_model(folder, set(by_layer))
    for name, curve in by_layer.items():
        calls = 1 if name in _ONCE_A_STEP else layers * (2 if name == "layernorm" else 1)
        dense.append(Curve(curve.sizes, calls * np.asarray(curve.times_ns)))
    per_sequence = _curves(folder / "per_sequence.csv", "sequences")
    if sampler:
        per_sequence["sampler"] = sampler
    attention = _attention(folder / "attention.csv", decode_tokens)
    attention = attention._replace(times_ns=layers * attention.times_ns)
    return add_curves(*dense), add_curves(*per_sequence.values()), attention


def _refuse_a_part_of_a_model(folder: Path, dense_layers: set[str]) -> None:
    if (path := folder / "linear_attention.csv").exists():
        raise InputError(f"{path}: the times of linear-attention layers are not modelled")
    if {"qkv_proj", "o_proj"} <= dense_layers <= _BESIDE_THE_MLP:  # only tp1 has a moe.csv
        raise InputError(
            f"{folder / 'dense.csv'}: has no MLP, and the times of expert layers are not modelled"
        )


def read_sampler_times(spec: SamplerCost) -> Curve:
    """The one series that `where` picks, over the number of rows."""
    where = {f"where {name}": name for name in spec.where}
    wanted = {role: Wanted([name]) for role, name in where.items()} | {
        "rows": Wanted(["rows"]),
        "time": Wanted(["us", "time_us", "value"]),
        "unit": Wanted(["unit"], required=False),
    }
    labels = {role: _label(spec.where[name]) for role, name in where.items()} | {"unit": "us"}
    times: dict[int, float] = {}
    for batch in Table(Path(spec.path), wanted):
        for role in labels.keys() & batch.columns.keys():
            cells = enumerate(batch.columns[role])
            batch = batch.only([row for row, cell in cells if _label(cell) == labels[role]])
        if not batch.numbers:
            continue
        sizes = CountColumn("rows").counts(batch).tolist()
        for row, time_ns in enumerate(_times_ns(batch, NumberColumn("time"))):
            if sizes[row] in times:
                batch.fail(row, "rows", "has a second time; pick one series with `where`")
            times[sizes[row]] = time_ns
    if not times:
        raise InputError(f"{spec.path}: no row in microseconds matches `where`: {spec.where}")
    return _curve(times)


def _label(cell: object) -> str:
    text = str(cell).strip().lower()
    try:
        return str(float(text))
    except ValueError:
        return text


def _times_ns(batch: Batch, column: NumberColumn) -> list[float]:
    microseconds = column.decimals(batch)
    for row, time in enumerate(microseconds):
        if not 0 <= time <= 10**9:
            batch.fail(row, "time", "should be from 0 to 1e9 microseconds")
    return [float(time * 1000) for time in microseconds]


def _points(path: Path, labels: Sequence[str], sizes: Sequence[str]) -> Points:
    """A point that was measured more than once gets the mean."""
    wanted = {name: Wanted([name]) for name in (*labels, *sizes)} | {"time": Wanted(["time_us"])}
    counters = [(NumberColumn if name == "prefill_key" else CountColumn)(name) for name in sizes]
    timer = NumberColumn("time")
    repeats = defaultdict(list)
    for batch in Table(path, wanted):
        names = [map(_label, batch.columns[label]) for label in labels]
        keys = zip(*names, *(_sizes(batch, counter) for counter in counters), strict=True)
        for key, time_ns in zip(keys, _times_ns(batch, timer), strict=True):
            repeats[key].append(time_ns)
    if not repeats:
        raise InputError(f"{path}: has no rows")
    return {key: sum(sorted(times)) / len(times) for key, times in sorted(repeats.items())}


def _sizes(batch: Batch, column: NumberColumn) -> list[float]:
    if isinstance(column, CountColumn):
        return column.counts(batch).tolist()
    means = column.decimals(batch)
    for row, mean in enumerate(means):
        if not 0 <= mean <= limits.SEQUENCE_TOKENS:
            batch.fail(row, column.role, f"should be from 0 to {limits.SEQUENCE_TOKENS:,}")
    return [float(mean) for mean in means]


def _curves(path: Path, size: str) -> dict[str, Curve]:
    layers: dict[str, dict[int, float]] = defaultdict(dict)
    for (layer, count), time_ns in _points(path, ["layer"], [size]).items():
        layers[layer][count] = time_ns
    for layer, times in layers.items():
        if not layer or (len(times) == 1 and max(map(len, layers.values())) > 1):
            problem = "has one row, where others have several; is it a total or misspelt?"
            raise InputError(f"{path}: layer {layer!r:.60} {problem if layer else 'has no name'}")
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


def _attention_points(path: Path, decode_tokens: int) -> tuple[Points, bool]:
    """Those of the nearest `decode_q_len`, and whether prefills are measured by `prefill_key`."""
    optional = ("layer", "prefill_key", "decode_q_len")
    wanted = {name: Wanted([name], required=False) for name in optional}
    batches = list(Table(path, wanted | {"time": Wanted(["time_us"])}))
    if not batches:
        raise InputError(f"{path}: has no rows")
    kinds = sorted({_label(cell) for batch in batches for cell in batch.columns.get("layer", ())})
    if len(kinds) > 1:
        raise InputError(f"{path}: several kinds of attention are not modelled: {kinds!r:.200}")
    found = {name for batch in batches for name in batch.header}
    by_keys = "prefill_key" in found
    axes = ("prefill_chunk", "prefill_key" if by_keys else "kv_prefill", "n_decode", "kv_decode")
    if "decode_q_len" not in found:
        return _points(path, [], axes), by_keys
    points = _points(path, [], (*axes, "decode_q_len"))
    nearest = min(sorted({key[4] for key in points}), key=lambda q: abs(q - decode_tokens))
    # A step without decodes is listed once, whatever the lengths.
    return {key[:4]: ns for key, ns in points.items() if key[4] == nearest or not key[2]}, by_keys


def _attention(path: Path, decode_tokens: int) -> Grid:
    """A full grid. Profiles leave out points that no step can reach, or that do not fit."""
    points, by_keys = _attention_points(path, decode_tokens)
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
    return Grid(axes, grid, by_keys)
