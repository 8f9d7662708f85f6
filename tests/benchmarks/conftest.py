"""Fixtures that hand measurements to pytest-benchmark, and the CSV made from its entries."""

import copy
import math
import statistics
import time
from pathlib import Path
from typing import Any, NamedTuple

import pytest

from testbed import InputError
from testbed.results.benchmark_json import FIXED, rows_of, seconds_in
from testbed.tools.bench.context import context

BASELINE, KEYS = pytest.StashKey[object](), pytest.StashKey[set]()
CLOCKS = {"cpu": time.process_time, "wall": time.perf_counter}


class Timed(NamedTuple):
    value: float  # the median round, in the unit asked for
    result: Any  # what the last round returned


class Recorder:
    """pytest-benchmark's fixture times one thing a test, and a ratio needs two from one run. So
    each time here goes through a copy of that fixture, with its own name and clock."""

    def __init__(self, benchmark, keys):
        self._unused, self._keys = copy.copy(benchmark), keys
        self._last, self._figures, self._started = None, [], time.perf_counter()

    def timed(
        self, name, subject, work, unit, /, *, rounds=3, setup=None, per=1, clock="wall", **case
    ):
        def timer():
            return CLOCKS[clock]() / per

        entry = self._entry(self._described(name, subject, unit, case), clock, timer)
        result = entry.pedantic(work, setup=setup and (lambda: setup() and None), rounds=rounds)
        median = entry.stats["median"] if entry.stats else math.nan  # under --benchmark-disable
        return Timed(median / seconds_in(unit), result)

    def record(self, name, subject, value, unit, /, *, clock="wall", **case):
        values = list(map(float, value)) if hasattr(value, "__iter__") else [float(value)]
        described = self._described(name, subject, unit, case)
        assert all(map(math.isfinite, values)), f"{described} is {value}"
        if seconds := seconds_in(unit):
            self._replay(described, clock, [each * seconds for each in values])
        else:
            self._figures.append(described | {"value": float(f"{statistics.median(values):.5g}")})
        return statistics.median(values)

    def finish(self):
        if self._figures:
            if self._last is None:  # figures need an entry to stand in: the test's own duration
                self._replay(None, "wall", [time.perf_counter() - self._started])
            self._last.extra_info["figures"] = self._figures

    def _described(self, name, subject, unit, case):
        key = (name, subject, unit, *sorted(case.items()))
        assert key not in self._keys, f"{key} is recorded twice: a keyword should tell them apart"
        assert not case.keys() & set(FIXED), "a keyword has the name of a fixed column"
        self._keys.add(key)
        plain = {key: x.item() if hasattr(x, "item") else x for key, x in case.items()}
        return {"benchmark": name, "subject": str(subject), "unit": unit} | plain

    def _replay(self, described, clock, durations):
        readings = (reading for duration in durations for reading in (0.0, duration))
        entry = self._entry(described, clock, lambda: next(readings))
        entry.pedantic(lambda: None, rounds=len(durations))

    def _entry(self, described, clock, timer):
        self._last = entry = copy.copy(self._unused)
        timer.__name__ = f"{clock}_time"
        entry._timer, entry.extra_info = timer, {"time": described, "clock": clock}
        if described:
            case = (f"{key}={x}" for key, x in described.items() if key not in FIXED)
            entry.name = " ".join([described["subject"], *case])
            entry.group = f"{described['benchmark']}, {clock} time"
            entry.fullname = f"{entry.fullname}::{described['benchmark']} {entry.name}"
        return entry


@pytest.fixture
def recorder(benchmark, pytestconfig):
    recorder = Recorder(benchmark, pytestconfig.stash.setdefault(KEYS, set()))
    yield recorder
    recorder.finish()
    benchmark.skipped = True  # or it warns that it was not used: its copies were


@pytest.fixture
def timed(recorder):
    """`timed("pool.extend", "cpu", work, "us", sequences=1024)` times `work()`.

    The subject is what was timed: a back end, a peer or a floor. `setup()` runs before each of the
    `rounds`, untimed; a time is divided by `per`; `clock` is "wall" or "cpu". Other keywords
    describe the case.
    """
    return recorder.timed


@pytest.fixture
def record(recorder):
    """`record("pool.extend", "cupy", [7.5, 7.6], "us", clock="device")` keeps what was measured in
    another way: one value, or one a round. It returns the median.

    More is better in the unit `x` and in units that end in `/s`; in all others, less is.
    """
    return recorder.record


@pytest.fixture(scope="session")
def results_file(pytestconfig):
    """The baseline is read before anything is saved, since both may be one file."""
    from testbed.core.overwriting import Made, checked_target
    from testbed.results.benchmarks import load_benchmarks

    try:
        checked_target(results_path(pytestconfig), Made.BENCHMARK_TABLE)
        if name := pytestconfig.getoption("--benchmark-baseline"):
            pytestconfig.stash[BASELINE] = load_benchmarks(name)
    except InputError as error:
        pytest.exit(str(error), returncode=pytest.ExitCode.USAGE_ERROR)
    return results_path(pytestconfig)


@pytest.fixture(autouse=True)
def save_so_far(pytestconfig, results_file):
    """pytest-benchmark saves only at the end. A session that is killed keeps the CSV."""
    from testbed.results.benchmarks import save_benchmarks

    yield
    if rows := measured(pytestconfig):
        machine = context()
        save_benchmarks((row | machine for row in rows), results_file)


def measured(config):
    entries = (each for each in config._benchmarksession.benchmarks if each and not each.has_error)
    return [row for entry in entries for row in rows_of(entry.as_dict(include_data=False))]


def results_path(config):
    return Path(config.getoption("--benchmark-out") or config.rootpath / "runs/benchmarks.csv")


@pytest.hookimpl(optionalhook=True)
def pytest_benchmark_update_json(output_json):
    output_json["context"] = context()


def pytest_terminal_summary(terminalreporter, config):
    if KEYS not in config.stash and BASELINE not in config.stash:
        return
    if not (rows := measured(config)):
        return
    from testbed.results.benchmarks import compare_benchmarks

    path = results_path(config)
    terminalreporter.section("side by side")
    terminalreporter.write_line("\n".join([*tables(rows), f"\nSaved in {path}"]))
    if BASELINE in config.stash:
        terminalreporter.section(f"against {config.getoption('--benchmark-baseline')}")
        terminalreporter.write_line(changes(compare_benchmarks(path, config.stash[BASELINE])))


def tables(rows):
    """For each benchmark and unit, a row for each case and a column for each subject."""
    import pandas as pd

    from testbed.results.benchmarks import case_names
    from testbed.results.display import figure

    table = pd.DataFrame(rows, dtype=object)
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
    if "unsure" in counts:
        lines.append("A gain over a baseline from another machine is rated unsure.")
    changed = comparison[comparison["verdict"].isin(["better", "unsure", "worse"])]
    if len(changed):
        shown = changed.sort_values("speedup").drop(columns="same_hardware")
        lines.append(shown.to_string(index=False, float_format="{:.3g}".format))
    return "\n".join(lines)
