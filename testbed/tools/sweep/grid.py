"""Plans a sweep's runs, has the missing ones carried out, and gathers the results."""

import hashlib
import itertools
import math
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import closing
from typing import Any

import pandas as pd

from testbed import __version__
from testbed.core.errors import InputError
from testbed.results.summary import flatten
from testbed.scenario import limits as bounds
from testbed.scenario.cost_schema import Tables
from testbed.scenario.overrides import split_assignment
from testbed.scenario.read import Draft, scenario_data
from testbed.scenario.yaml_io import parse_yaml
from testbed.sim.cost.profile import Profile
from testbed.tools.executor import Failure, run_tasks
from testbed.tools.sweep.search import Search
from testbed.tools.sweep.shipping import SweepInputs, passed_classes
from testbed.tools.sweep.store import Store
from testbed.tools.sweep.table import as_cells, by_point
from testbed.tools.sweep.worker import Task, run_task

Vary = Mapping[str, Iterable[Any]] | Iterable[str]


class Sweep:
    """The arguments are those of `testbed.sweep`."""

    def __init__(
        self,
        draft: Draft,
        vary: Vary | None,
        seeds: int | Iterable[int] | None,
        *,
        backend: str,
        search: str | None,
        limits: Mapping[str, Any] | Iterable[str] | None,
        between: Sequence[float] | None,
        allow_plugins: bool,
    ) -> None:
        self._draft, self._backend, self._allow_plugins = draft, backend, allow_plugins
        self._search = Search.of(search, limits, between)
        self.axes = _axes(vary)
        if "seed" in self.axes and seeds is not None:
            raise InputError("give the seeds either as `seeds` or as a varied key, not both")
        self._seeds = _seeds(self.axes.pop("seed", seeds), draft.data.get("seed") or 0)
        self.runs = len(self._seeds) * math.prod(map(len, self.axes.values()))
        if self.runs > bounds.SWEEP_POINTS:
            raise InputError(f"{self.runs:,} runs are over the limit of {bounds.SWEEP_POINTS:,}")
        self.resumed = 0  # runs that an earlier call had finished

    def run(
        self,
        out: str | os.PathLike[str] | None,
        workers: int | None,
        scheduler: str | None,
        progress: Callable[[int], Callable[[], None]] | None = None,
    ) -> pd.DataFrame:
        inputs = SweepInputs(remote=scheduler is not None)
        cells = itertools.product(*map(as_cells, self.axes.values()))
        points = enumerate(zip(itertools.product(*self.axes.values()), cells, strict=True))
        planned = [
            (
                {"point": number, **dict(zip(self.axes, shown, strict=True)), "seed": seed},
                self._plan(values, seed, inputs),
            )
            for number, (values, shown) in points
            for seed in self._seeds
        ]
        _refuse_if_all_bad([plan for _, plan in planned])
        tasks = {plan.key: plan for _, plan in planned if isinstance(plan, Task)}

        store = None if out is None else Store(out)
        results: dict[str, Any] = {key: store and store.finished(key) for key in tasks}
        missing = [task for key, task in tasks.items() if results[key] is None]
        self.resumed = len(tasks) - len(missing)
        advance = progress(len(missing)) if progress else None
        shared = (inputs.contents, self._backend, self._search)
        with closing(
            run_tasks(run_task, missing, *shared, workers=workers, scheduler=scheduler)
        ) as finished:
            for task, result in finished:
                results[task.key] = result
                if store and not isinstance(result, Failure):
                    store.add(task.key, result)
                if advance:
                    advance()

        outcomes = [results[plan.key] if isinstance(plan, Task) else plan for _, plan in planned]
        _refuse_if_all_bad(outcomes)
        runs = pd.DataFrame(
            [_row(label, x) for (label, _), x in zip(planned, outcomes, strict=True)]
        )
        table = by_point(runs, list(self.axes))
        if store:
            about = {"vary": list(self.axes), "search": self._search and self._search.kind}
            store.write_tables(table, runs, about)
        return table

    def _plan(self, values: Sequence[Any], seed: int, inputs: SweepInputs) -> Task | Failure:
        try:
            draft = self._draft.changed(dict(zip(self.axes, values, strict=True)) | {"seed": seed})
            scenario = draft.validate(self._allow_plugins)
            data = scenario_data(scenario)
            data.pop("expect", None)  # it spoke of the scenario as written
            if isinstance(scenario.cost, Tables):  # a worker will not know the folder's name
                folder, gpus = Profile.of(scenario.cost)
                data["cost"] |= {"path": str(folder), "tensor_parallel": gpus}
            classes = passed_classes(scenario)
            code = inputs.code(scenario) + classes.hex()
            return Task(_key(data, inputs, self._search, code), data, classes)
        except InputError as error:
            return Failure(str(error), bad_input=True)


def _key(data: dict[str, Any], inputs: SweepInputs, search: Search | None, code: str) -> str:
    """Files count by their contents. The back end does not count, as all give the same result."""
    by_contents = inputs.pack(data)
    return hashlib.sha256(repr((__version__, by_contents, search, code)).encode()).hexdigest()[:24]


def _axes(vary: Vary | None) -> dict[str, list[Any]]:
    if isinstance(vary, Mapping):
        pairs = list(vary.items())
    else:
        texts = map(split_assignment, [vary] if isinstance(vary, str) else vary or ())
        pairs = [(key, parse_yaml(f"[{text}]", key).data) for key, text in texts]
    axes: dict[str, list[Any]] = {}
    for key, values in pairs:
        if key in axes:
            raise InputError(f"{key} is varied twice")
        many = isinstance(values, Iterable) and not isinstance(values, str | Mapping)
        listed = itertools.islice(values, bounds.SWEEP_POINTS + 1) if many else ()
        axes[key] = [each.item() if hasattr(each, "dtype") else each for each in listed]
        if not axes[key]:
            raise InputError(f"{key} should be varied over a list of one or more values")
    return axes


def _seeds(seeds: int | Iterable[int] | None, own: Any) -> Sequence[Any]:
    if seeds is None:
        return [own]
    if isinstance(seeds, int):
        first = own if isinstance(own, int) else 0
        seeds = range(first, first + seeds)
    listed = list(itertools.islice(seeds, bounds.SWEEP_POINTS + 1))
    if not listed or len(set(map(repr, listed))) < len(listed):
        raise InputError("a sweep needs one or more seeds, all different")
    return listed


def _refuse_if_all_bad(outcomes: Sequence[Any]) -> None:
    if all(isinstance(each, Failure) and each.bad_input for each in outcomes):
        raise InputError(outcomes[0].message)


def _row(label: dict[str, Any], outcome: dict[str, Any] | Failure) -> dict[str, Any]:
    if isinstance(outcome, Failure):
        return label | {"error": outcome.message}
    figures = {key: x for key, x in flatten(outcome).items() if not isinstance(x, list)}
    return label | figures | label | {"error": None}
