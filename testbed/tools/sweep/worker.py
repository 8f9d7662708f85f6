"""What a worker does with one run of a sweep."""

import pickle
from collections.abc import Mapping
from typing import Any, NamedTuple

from testbed.core.errors import InvariantError
from testbed.core.plugins import PASSED
from testbed.results.run import Run
from testbed.scenario.read import Draft
from testbed.tools.executor import Failure
from testbed.tools.sweep.search import NothingMeetsLimitsError, Search
from testbed.tools.sweep.shipping import Contents, unpacked


class Task(NamedTuple):
    key: str  # of everything that decides the result
    data: dict[str, Any]
    classes: bytes  # pickled, by the names that they have in `data`


def run_task(
    task: Task, inputs: Mapping[str, Contents], backend: str, search: Search | None
) -> dict[str, Any] | Failure:
    from testbed.simulate import simulate

    def run_with(overrides: dict[str, Any], keep_tables: bool = False) -> Run:
        # The caller has already had to allow any plug-ins.
        scenario = Draft(task.data).changed(overrides).validate(allow_plugins=True)
        return simulate(scenario, backend, keep_tables=keep_tables)

    PASSED.update(pickle.loads(task.classes))
    with unpacked(task.data, inputs):
        try:
            if search is None:
                return run_with({}).summary
            return search.run(Draft(task.data).validate(allow_plugins=True), run_with)
        except (InvariantError, NothingMeetsLimitsError) as error:
            return Failure(str(error))
