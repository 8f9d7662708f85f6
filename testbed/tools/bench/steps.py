"""Timing an engine's step: each call follows a kernel that writes the logits, as a model's does."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from testbed.adapters import sampler_steps, samplers, verifiers
from testbed.core.sampling import Array
from testbed.sampling import Sampler
from testbed.sampling.arrays import HOST, from_numpy, to_numbers
from testbed.sampling.outside import OutsideSampler
from testbed.sampling.validation import DEFAULTS
from testbed.tools.bench import step_cases
from testbed.tools.bench.cells import DISTINCT_ROWS, Cell, distinct_rows
from testbed.tools.bench.clocks import Timing, clock_for
from testbed.tools.bench.entries import OURS, PEER, Entry, Unsupported, Wrong
from testbed.tools.bench.step_cases import CASES, DRAFTS

_find_verifier = functools.cache(verifiers.find_verifier)


class Steps:
    def __init__(self, cell: Cell) -> None:
        self.cell, self.case = cell, CASES[cell.filter]
        self._made: dict[tuple[str, int], tuple[Array, dict[str, Any]]] = {}

    def inputs(self, library: str, device: int) -> list[Array]:
        return [self._arguments(library, device)[0]]

    def time(self, entry: Entry) -> Timing:
        sampler = entry.sampler
        if self.cell.dtype not in sampler.declared.dtypes:
            raise Unsupported
        logits, given = self._arguments(sampler.library, sampler.device)
        bind = self._peer if entry.role == PEER else self._own
        step, clock = bind(entry, logits, given), clock_for(sampler.library, sampler.device)
        returned = step(clock.copy(logits))  # peers write to it
        tokens, logprobs = self._outputs(sampler, returned)
        if complaint := step_cases.implausible(self.cell, tokens, logprobs):
            raise Wrong(complaint)
        if entry.role == OURS and sampler.device != HOST:
            wanted = self._on_the_cpu
            for name, field in zip(wanted._fields, returned, strict=True):
                if field is not None and not np.array_equal(
                    to_numbers(field), getattr(wanted, name)
                ):
                    raise Wrong(f"its {name} differ from the CPU's")
        return clock.time_after_writing(step, logits)

    def _arguments(self, library: str, device: int) -> tuple[Array, dict[str, Any]]:
        """The logits, and the arguments other than filters and seeds."""
        if (library, device) not in self._made:
            cell, lines = self.cell, step_cases.sources(self.cell)

            def taken(distinct: Any, order: np.ndarray, dtype: str = "") -> Any:
                if isinstance(distinct, tuple):
                    return tuple(taken(part, order) for part in distinct)
                order = from_numpy(np.ascontiguousarray(order), library, device)
                return from_numpy(distinct, library, device, dtype)[order]

            lists = step_cases.lists(cell.filter, cell.vocab, cell.dtype)
            given = {
                name: taken(x, np.arange(cell.rows) % DISTINCT_ROWS) for name, x in lists.items()
            }
            if self.case.drafts == "logits":
                drafted = step_cases.draft_rows(cell.vocab, cell.dtype)
                given["draft_logits"] = taken(drafted, lines[:, :DRAFTS], cell.dtype)
            if self.case.logprobs is not None:
                given |= {"logprobs": "raw", "top_logprobs": self.case.logprobs}
            logits = taken(distinct_rows("zipf", cell.vocab, cell.dtype), lines, cell.dtype)
            self._made[library, device] = logits, given
        return self._made[library, device]

    def _own(self, entry: Entry, logits: Array, given: dict[str, Any]) -> Callable[[Array], Any]:
        """Ours and the user's get one value a row, as an engine has them."""
        sampler, rows, given = entry.sampler, self.cell.rows, dict(given)
        for name, value in self.case.filters.items():
            if value != DEFAULTS[name]:
                column = np.full(rows, value, np.int32 if name == "top_k" else np.float32)
                given[name] = sampler.convert(column) if sampler.takes_per_row(name) else value
        for name in "seed", "position":
            if sampler.takes(name):
                given[name] = sampler.convert(np.arange(rows)) if sampler.takes_per_row(name) else 1
        if entry.role == OURS:
            if self.case.drafts:
                return functools.partial(Sampler(sampler.name).verify, **given)
            return Sampler(sampler.name, **given)
        if not sampler.takes("seed") and sampler.takes("uniforms"):
            given["uniforms"] = sampler.convert(np.random.default_rng(0).random(rows))
        if given.get("top_logprobs") == 0:
            del given["top_logprobs"]
        if not sampler.takes(*given) or sampler.verifies != bool(self.case.drafts):
            raise Unsupported
        return functools.partial(sampler.call, arguments=given)

    def _peer(self, entry: Entry, logits: Array, given: dict[str, Any]) -> Callable[[Array], Any]:
        sampler, case = entry.sampler, self.case
        filters = case.filters | ({"seed": 1} if sampler.takes("seed") else {})
        if "draft_len" in given:
            raise Unsupported
        if case.drafts and sampler.name in verifiers.VERIFIERS:
            verifier = _find_verifier(sampler.name)
            if case.drafts == "logits" or not verifier.requires("draft_logits"):
                return functools.partial(verifier.call, arguments=filters | given)
        is_slow = sampler.name.startswith("torch") and case.temperature  # by ten times or more
        if case.drafts == "logits" or (is_slow and logits.is_cuda):
            raise Unsupported
        if samplers.is_redundant(sampler.name, **case.filters):
            raise Unsupported
        draw = functools.partial(sampler.call, arguments=filters)
        if case.drafts:  # a draw at every place verifies them too, but for a comparison
            return lambda x: draw(x.flatten(0, 1))
        return sampler_steps.whole_step(draw, logits, given)

    def _outputs(self, sampler: OutsideSampler, returned: Any) -> tuple[np.ndarray, Any]:
        rows = self.cell.rows
        if not self.case.drafts:
            result = sampler.result_of(returned, rows)
            return result.tokens[:, None], result.logprobs
        tokens = sampler.verified(returned, rows, DRAFTS + 1)
        if (tokens >= 0).all():  # make the comparison that a plain sampler leaves out
            drafts = step_cases.lists(self.cell.filter, self.cell.vocab, self.cell.dtype)
            equal = tokens[:, :DRAFTS] == drafts["draft_tokens"][np.arange(rows) % DISTINCT_ROWS]
            tokens[:, 1:][~np.logical_and.accumulate(equal, axis=1)] = -1
        return tokens, None

    @functools.cached_property
    def _on_the_cpu(self) -> Any:
        # In torch where there is one, since NumPy has no bfloat16 of its own.
        library = "torch" if ("torch", 0) in self._made else "numpy"
        entry = Entry(OURS, OutsideSampler(samplers.ours("cpu", library), "cpu"))
        logits, given = self._arguments(library, HOST)
        result = self._own(entry, logits, given)(logits)
        return result._make(x if x is None else to_numbers(x) for x in result)
