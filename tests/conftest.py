"""Options and fixtures of the whole suite."""

import importlib.util
import os
import shutil
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from testbed import backends
from testbed.cli import main
from tests.support import emulator

HAS_GPU = backends.best_gpu() is not None
if not HAS_GPU:
    os.environ["NUMBA_ENABLE_CUDASIM"] = "1"
    emulator.install()

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck
)
settings.load_profile("seeded")


class Backend(str):
    """A back end's name. It is not `real` where a slow stand-in plays the GPU."""

    @property
    def real(self):
        return self == "cpu" or HAS_GPU


def gpu_param(name):
    if name == "cupy" and not HAS_GPU:
        missing = None if shutil.which("g++") else "g++"
    else:
        missing = None if importlib.util.find_spec(name.replace("-", "_")) else name
    marks = [pytest.mark.skipif(missing is not None, reason=f"needs {missing}")]
    return pytest.param(name, marks=[*marks, pytest.mark.gpu] if HAS_GPU else marks)


GPU_BACKENDS = [gpu_param("numba-cuda"), gpu_param("cupy")]


@pytest.fixture(scope="session", params=["cpu", *GPU_BACKENDS])
def backend(request):
    return Backend(request.param)


@pytest.fixture(scope="session", params=GPU_BACKENDS)
def gpu_backend(request):
    return Backend(request.param)


@pytest.fixture(scope="session")
def data():
    """The folder of public traces, logits and measurements."""
    if "TESTBED_DATA" not in os.environ:
        pytest.skip("TESTBED_DATA is unset; docs/testing.md says where the files are published")
    return Path(os.environ["TESTBED_DATA"])


@pytest.fixture
def cli(capsys):
    """Runs a command, and returns its exit status, its output and its errors."""

    def call(*arguments):
        with pytest.raises(SystemExit) as stop:
            main(arguments)
        return stop.value.code, *capsys.readouterr()

    return call


def pytest_addoption(parser):
    parser.addoption("--benchmark", action="store_true", help="run the benchmarks, and no tests")
    parser.addoption("--benchmark-out", metavar="FILE", help="default: runs/benchmarks.csv")
    parser.addoption("--benchmark-baseline", metavar="FILE", help="saved results to compare with")


def pytest_collection_modifyitems(config, items):
    asked = config.getoption("--benchmark") or config.getoption("--benchmark-only", False)
    for item in items:
        if item.path.parent.name == "benchmarks" and not item.get_closest_marker("benchmark"):
            item.add_marker(pytest.mark.benchmark)
        if item.get_closest_marker("benchmark") and not asked:
            item.add_marker(pytest.mark.skip(reason="a benchmark: run pytest --benchmark"))
        if item.get_closest_marker("gpu") and not HAS_GPU:
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))
    if asked:
        config.hook.pytest_deselected(items=[item for item in items if not is_benchmark(item)])
        items[:] = filter(is_benchmark, items)


def is_benchmark(item):
    return item.get_closest_marker("benchmark") or "benchmark" in getattr(item, "fixturenames", ())
