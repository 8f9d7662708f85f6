"""Timing a bare call over inputs that are too many for the caches."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from testbed.adapters import samplers
from testbed.core.sampling import Array
from testbed.sampling import Sampler
from testbed.sampling.arrays import from_numpy
from testbed.sampling.validation import DEFAULTS
from testbed.tools.bench.cells import FILTERS, Cell, distinct_rows, implausible
from testbed.tools.bench.clocks import Timing, clock_for
from testbed.tools.bench.entries import OURS, PEER, Entry, Unsupported, Wrong

# A walk reads so many bytes of logits, to overflow the last cache, in at most so many inputs.
_WALK_BYTES, _MAX_INPUTS = 192 << 20, 400


class Walks:
    def __init__(self, cell: Cell) -> None:
        self.cell = cell
        self._made: dict[tuple[str, int], list[Array]] = {}

    def inputs(self, library: str, device: int) -> list[Array]:
        """Batches in separate memory. Row i of the first is distinct row i, and they repeat."""
        if (library, device) not in self._made:
            cell, rows = self.cell, self.cell.rows
            distinct = distinct_rows(cell.shape, cell.vocab, cell.dtype)
            count = min(_MAX_INPUTS, max(2, -(-_WALK_BYTES // (rows * distinct[0].nbytes))))
            order = from_numpy(np.arange(count * rows) % len(distinct), library, device)
            pool = from_numpy(distinct, library, device, cell.dtype)[order]
            self._made[library, device] = [pool[i * rows : (i + 1) * rows] for i in range(count)]
        return self._made[library, device]

    def time(self, entry: Entry) -> Timing:
        cell, sampler = self.cell, entry.sampler
        if sampler.verifies or cell.dtype not in sampler.declared.dtypes:
            raise Unsupported
        if all(samplers.is_redundant(sampler.name, **each) for each in FILTERS[cell.filter]):
            raise Unsupported
        calls = [(rows, _bind(cell, entry, rows)) for rows in cell.calls()]
        inputs = self.inputs(sampler.library, sampler.device)
        results = [
            sampler.result_of(call(inputs[0][rows]), rows.stop - rows.start) for rows, call in calls
        ]
        if complaint := implausible(cell, np.concatenate([result.tokens for result in results])):
            raise Wrong(complaint)

        def step(logits: Array) -> None:
            for rows, call in calls:
                call(logits[rows])

        clock = clock_for(sampler.library, sampler.device)
        return clock.time(step if len(calls) > 1 else calls[0][1], inputs)


def _bind(cell: Cell, entry: Entry, rows: slice) -> Callable[[Array], Any]:
    """One call of a step. Peers get scalars where they can, which is their fastest way."""
    sampler, arguments = entry.sampler, {}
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
        return Sampler(sampler.name, **arguments)
    return functools.partial(sampler.call, arguments=arguments)
