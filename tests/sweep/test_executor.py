"""Local processes and a real Dask cluster, with workers that raise and die."""

import itertools
import os
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

from testbed.tools.executor import Failure, run_tasks
from tests.support.loopback import loopback_cluster
from tests.support.tasks import obey, process_id


@pytest.fixture(params=["local", "dask"])
def where(request):
    if request.param == "local":
        yield {"workers": 2}
        return
    with loopback_cluster(threads=1) as address:
        yield {"scheduler": address}


def test_a_task_that_raises_or_loses_its_worker_costs_no_other(where, tmp_path):
    results = dict(run_tasks(obey, ["print", "raise", "die once", "a", "b"], tmp_path, **where))
    assert results.pop("raise") == Failure("KeyError: 'asked to'")
    assert results == {task: task.upper() for task in ("print", "die once", "a", "b")}
    assert (tmp_path / "died").exists()


def test_a_task_that_always_kills_its_worker_fails_alone(tmp_path):
    results = dict(run_tasks(obey, ["die", "a"], tmp_path, workers=1))
    assert results == {
        "die": Failure("its worker was lost 3 times, last with exit status -9"),
        "a": "A",
    }


def test_tasks_are_drawn_lazily_and_closing_ends_the_workers():
    with closing(run_tasks(process_id, itertools.count(), workers=1)) as results:
        _, worker = next(results)
    with pytest.raises(ProcessLookupError):
        os.kill(worker, 0)


def test_workers_do_not_outlive_a_killed_parent():
    script = (
        "from testbed.tools.executor import run_tasks; from tests.support.tasks import obey;"
        "list(run_tasks(obey, ['hang'], None, workers=1))"
    )
    root = Path(__file__).parents[2]
    with subprocess.Popen(
        [sys.executable, "-c", script], stderr=subprocess.PIPE, cwd=root
    ) as parent:
        assert parent.stderr.readline() == b"hanging\n"
        parent.kill()
        assert parent.communicate(timeout=60)[1] == b""  # the worker has closed its end too
