"""Times our sampler, a user's and the installed peers against one read of the logits."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

import testbed.sampling
from testbed import backends
from testbed.adapters import samplers as peers
from testbed.core.errors import BackendError
from testbed.core.sampling import Array
from testbed.sampling.arrays import HOST, from_numpy
from testbed.sampling.outside import OutsideSampler
from testbed.sampling.validation import DEFAULTS
from testbed.tools.bench.cells import Cell, distinct_rows, implausible
from testbed.tools.bench.clocks import CpuClock, GpuClock, Timing

OURS, USER, PEER = "ours", "user", "peer"
_PEERS = {
    False: ("transformers", "torch"),
    True: ("flashinfer", "flashinfer-logits", "flashinfer-cake", "vllm", "torch-cuda"),
}
# A step walks over so many bytes of logits, to overflow the last cache, in at most so many inputs.
_WALK_BYTES, _MAX_INPUTS = 192 << 20, 400


class Entry(NamedTuple):
    role: str
    sampler: OutsideSampler


class Unsupported(Exception):
    """The sampler does not take what a cell asks for."""


def entries(
    on_gpu: bool, user: OutsideSampler | None = None, with_peers: bool = True
) -> list[Entry]:
    """Our back ends, the user's sampler and the peers, as far as they run on the CPU or GPU."""
    found = []
    if on_gpu:
        arrays = _gpu_arrays()
        for name in "cupy", "numba-cuda":
            with contextlib.suppress(BackendError):
                if not backends.get_gpu(name).simulated:
                    found.append(Entry(OURS, _ours(name, arrays)))
    else:
        found.append(Entry(OURS, _ours("cpu", "numpy")))
    if user:
        found.append(Entry(USER, user))
    for name in _PEERS[on_gpu] if with_peers else ():
        with contextlib.suppress(BackendError):
            found.append(Entry(PEER, peers.adapter(name)))
    return found


def _gpu_arrays() -> str:
    for arrays in "torch-cuda", "cupy":
        with contextlib.suppress(BackendError):
            _ours("auto", arrays)
            return arrays
    raise BackendError("timing on a GPU needs one, and either CuPy or torch with CUDA")


def _ours(backend: str, arrays: str) -> OutsideSampler:
    return OutsideSampler(peers.ours(backend, arrays), backend)


def measure(cells: list[Cell], contestants: list[Entry]) -> Iterator[list[dict[str, Any]]]:
    """For each cell, one record a contestant. Wrong tokens are reported and not timed."""
    for cell in cells:
        inputs = functools.cache(functools.partial(_inputs, cell))
        first = contestants[0].sampler
        clock = _clock(first.library, first.device)
        shared = cell._asdict() | {
            "shape": Path(cell.shape).stem,
            "device": clock.name(),
            "floor_us": clock.read_us(inputs(first.library, first.device)),
        }
        records = []
        for role, sampler in contestants:
            timing, note, ok = Timing(math.nan, math.nan, False), "", False
            try:
                timing, note = _time(
                    cell, Entry(role, sampler), inputs(sampler.library, sampler.device)
                )
                ok = not note
            except Unsupported:
                continue
            except Exception as error:  # one sampler's crash must not lose the others' figures
                note = f"it raised {type(error).__name__}: {error}"
            own = {"sampler": sampler.name, "role": role, "version": peers.version_of(sampler.name)}
            records.append(own | shared | timing._asdict() | {"ok": ok, "note": note})
        yield records


def speedups(results: pd.DataFrame) -> pd.DataFrame:
    """For each sampler that is no peer: its speed over the fastest peer of each cell."""
    timed, cell = results[results.ok], ["device", *Cell._fields]
    fastest = timed[timed.role == PEER].groupby(cell).us.min().rename("peer_us").reset_index()
    beside = timed[timed.role != PEER].merge(fastest, on=cell)
    ratios = (beside.peer_us / beside.us).groupby(beside.sampler, sort=False)
    return ratios.agg(geometric_mean=lambda x: np.exp(np.log(x).mean()), worst="min", cells="size")


@functools.cache
def _clock(library: str, device: int) -> CpuClock | GpuClock:
    return CpuClock() if device == HOST else GpuClock(library)


def _inputs(cell: Cell, library: str, device: int) -> list[Array]:
    """Batches in separate memory. Row i of the first is distinct row i, and they repeat."""
    distinct = distinct_rows(cell.shape, cell.vocab, cell.dtype)
    count = min(_MAX_INPUTS, max(2, -(-_WALK_BYTES // (cell.rows * distinct[0].nbytes))))
    order = np.arange(count * cell.rows) % len(distinct)
    pool = from_numpy(distinct, library, device, cell.dtype)[from_numpy(order, library, device)]
    return [pool[start : start + cell.rows] for start in range(0, len(pool), cell.rows)]


def _time(cell: Cell, entry: Entry, inputs: list[Array]) -> tuple[Timing, str]:
    sampler = entry.sampler
    calls = [(rows, _bind(cell, entry, rows)) for rows in cell.calls()]
    results = [
        sampler.result_of(call(inputs[0][rows]), rows.stop - rows.start) for rows, call in calls
    ]
    if complaint := implausible(cell, np.concatenate([result.tokens for result in results])):
        return Timing(math.nan, math.nan, False), complaint

    def step(logits: Array) -> None:
        for rows, call in calls:
            call(logits[rows])

    clock = _clock(sampler.library, sampler.device)
    return clock.time(step if len(calls) > 1 else calls[0][1], inputs), ""


def _bind(cell: Cell, entry: Entry, rows: slice) -> Callable[[Array], Any]:
    """One call of a step. Peers get scalars where they can, which is their fastest way."""
    sampler, arguments = entry.sampler, {}
    if cell.dtype not in sampler.declared.dtypes:
        raise Unsupported
    for name, every in cell.settings().items():
        values = every[rows]
        uniform = (values == values[0]).all()
        if uniform and values[0] == DEFAULTS[name]:
            continue
        if sampler.takes_per_row(name) and not (uniform and entry.role == PEER):
            arguments[name] = sampler.convert(values)
        elif uniform and sampler.takes(name):
            arguments[name] = values[0].item()
        else:
            raise Unsupported
    numbers = np.arange(cell.rows)[rows]
    if sampler.takes("seed"):
        each = sampler.takes_per_row("seed") and entry.role != PEER
        arguments["seed"] = sampler.convert(numbers) if each else 1
    elif sampler.takes("uniforms"):
        arguments["uniforms"] = sampler.convert(np.random.default_rng(0).random(len(numbers)))
    if entry.role == OURS:
        return testbed.sampling.Sampler(sampler.name, **arguments)
    return functools.partial(sampler.call, arguments=arguments)
