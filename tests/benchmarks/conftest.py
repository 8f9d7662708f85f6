"""How benchmarks record their results, which are saved after each and printed at the end."""

import datetime
import functools
import math
import platform
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest

from testbed import InputError
from testbed.core.host import processor_name, usable_cores

ROWS, BASELINE = pytest.StashKey[dict](), pytest.StashKey[object]()
LIBRARIES = (
    *("numpy", "numba", "numba_cuda", "cupy"),
    *("torch", "transformers", "flashinfer", "vllm", "dynamo"),
)


@pytest.fixture(scope="session")
def record(pytestconfig):
    """`record("pool.extend", "cupy", 7.5, "us", sequences=1024)` keeps one measured value.

    The subject is what was timed: a back end, a peer or a floor. Keywords describe the case.
    More is better in the unit `x` and in units that end in `/s`; in all others, less is.
    """
    from testbed.results.benchmarks import CONTEXT, MEASURE

    rows = pytestconfig.stash.setdefault(ROWS, {})

    def add(benchmark, subject, value, unit, /, **case):
        key = (benchmark, subject, unit, *sorted(case.items()))
        assert key not in rows, f"{key} is recorded twice: a keyword should tell the cases apart"
        assert not case.keys() & {*MEASURE, *CONTEXT}, "a keyword has the name of a fixed column"
        assert math.isfinite(value), f"{key} is {value}"
        measure = (benchmark, str(subject), float(f"{value:.5g}"), unit)
        rows[key] = dict(zip(MEASURE, measure, strict=True)) | case

    return add


@pytest.fixture(scope="session")
def baseline(pytestconfig):
    """Read before anything is saved, since the results may go to the same file."""
    from testbed.results.benchmarks import load_benchmarks

    if name := pytestconfig.getoption("--benchmark-baseline"):
        try:
            pytestconfig.stash[BASELINE] = load_benchmarks(name)
        except InputError as error:
            pytest.exit(str(error), returncode=pytest.ExitCode.USAGE_ERROR)


@pytest.fixture(autouse=True)
def save_so_far(pytestconfig, baseline):
    """A session that is killed keeps what it has measured."""
    from testbed.results.benchmarks import save_benchmarks

    yield
    if rows := pytestconfig.stash.get(ROWS, None):
        machine = context()
        save_benchmarks((row | machine for row in rows.values()), results_path(pytestconfig))


def results_path(config):
    return Path(config.getoption("--benchmark-out") or config.rootpath / "runs/benchmarks.csv")


def context():
    cpu, date = f"{processor_name()}, {usable_cores()} cores", datetime.date.today().isoformat()
    return {"cpu": cpu, "gpu": gpu_name(), "software": software(), "date": date}


def pytest_terminal_summary(terminalreporter, config):
    if not (rows := config.stash.get(ROWS, None)):
        return
    from testbed.results.benchmarks import compare_benchmarks

    path = results_path(config)
    lines = [*filter(None, context().values()), *tables(rows.values()), f"\nSaved in {path}"]
    terminalreporter.section("benchmarks")
    terminalreporter.write_line("\n".join(lines))
    if BASELINE in config.stash:
        terminalreporter.section(f"against {config.getoption('--benchmark-baseline')}")
        terminalreporter.write_line(changes(compare_benchmarks(path, config.stash[BASELINE])))


def tables(rows):
    """For each benchmark and unit, a row for each case and a column for each subject."""
    import pandas as pd

    from testbed.results.benchmarks import case_names
    from testbed.results.display import figure

    table = pd.DataFrame(list(rows), dtype=object)
    table["case"] = case_names(table)
    for (name, unit), part in table.groupby(["benchmark", "unit"], sort=False):
        wide = part.pivot(index="case", columns="subject", values="value")
        wide = wide.loc[part["case"].unique(), part["subject"].unique()]
        yield f"\n{name}, in {unit}"
        yield wide.map(figure).rename_axis(index=None, columns=None).to_string()


def changes(comparison):
    counts = comparison["verdict"].value_counts()
    lines = [", ".join(f"{count} {verdict}" for verdict, count in counts.items())]
    if not comparison.dropna()["same_hardware"].all():
        lines.append("The baseline was measured on other hardware.")
    changed = comparison[comparison["verdict"].isin(["better", "worse"])].sort_values("speedup")
    if len(changed):
        shown = changed.drop(columns="same_hardware")
        lines.append(shown.to_string(index=False, float_format="{:.3g}".format))
    return "\n".join(lines)


@functools.cache
def gpu_name():
    query = ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"]
    try:
        listed = subprocess.run(query, capture_output=True, text=True, check=True, timeout=20)
    except (OSError, subprocess.SubprocessError):
        return ""
    return listed.stdout.partition("\n")[0]


package_owners = functools.cache(metadata.packages_distributions)


def software():
    """The versions of the libraries that the benchmarks have used."""
    owners = package_owners()
    used = [owners[module][0] for module in LIBRARIES if module in sys.modules and module in owners]
    versions = [f"{name} {metadata.version(name)}" for name in used]
    return ", ".join([f"Python {platform.python_version()}", *versions])
