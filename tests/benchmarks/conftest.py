"""How benchmarks record their results, which are saved and printed when the session ends."""

import datetime
import math
import platform
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest

from testbed import InputError

ROWS = pytest.StashKey[dict]()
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


def pytest_terminal_summary(terminalreporter, config):
    if not (rows := config.stash.get(ROWS, None)):
        return
    from testbed.results import benchmarks

    context = {
        "cpu": benchmarks.processor_name(),
        "gpu": gpu_name(),
        "software": software(),
        "date": datetime.date.today().isoformat(),
    }
    path = Path(config.getoption("--benchmark-out") or config.rootpath / "runs/benchmarks.csv")
    baseline = config.getoption("--benchmark-baseline")
    try:
        try:
            earlier = baseline and benchmarks.load_benchmarks(baseline)  # `path` may be this file
        finally:
            benchmarks.save_benchmarks((row | context for row in rows.values()), path)
            lines = [*filter(None, context.values()), *tables(rows.values()), f"\nSaved in {path}"]
            terminalreporter.section("benchmarks")
            terminalreporter.write_line("\n".join(lines))
        if baseline:
            terminalreporter.section(f"against {baseline}")
            terminalreporter.write_line(changes(benchmarks.compare_benchmarks(path, earlier)))
    except InputError as error:
        pytest.exit(str(error), returncode=pytest.ExitCode.USAGE_ERROR)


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


def gpu_name():
    query = ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"]
    try:
        listed = subprocess.run(query, capture_output=True, text=True, check=True, timeout=20)
    except (OSError, subprocess.SubprocessError):
        return ""
    return listed.stdout.partition("\n")[0]


def software():
    """The versions of the libraries that the benchmarks have used."""
    owners = metadata.packages_distributions()
    used = [owners[module][0] for module in LIBRARIES if module in sys.modules and module in owners]
    versions = [f"{name} {metadata.version(name)}" for name in used]
    return ", ".join([f"Python {platform.python_version()}", *versions])
