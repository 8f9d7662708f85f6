"""Benchmark results are recorded, loaded and compared."""

import json
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

import testbed
from testbed import figures
from testbed.results.benchmarks import save_benchmarks

ROOT = Path(__file__).parents[2]
MACHINE = {"cpu": "A CPU", "gpu": "", "software": "Python", "date": "2000-01-01"}


def saved(path, *rows, **machine):
    fixed = ("benchmark", "subject", "value", "unit")
    table = [dict(zip(fixed, row, strict=False)) | row[4] | MACHINE | machine for row in rows]
    save_benchmarks(table, path)
    return path


SUITE = """
import time

def test_ours(timed, record):
    assert timed("nap", "cpu", lambda: time.sleep({nap}) or 7, "ms", clock="wall").result == 7
    record("extend", "cupy", [29, 30, 31], "us", clock="device", rows=64)
    record("extend", "cupy over peer", 2.5, "x", rows=64)

def test_no_time(record):
    record("cost", "roofline", 11.5, "%")

def test_a_users_own(benchmark):
    benchmark.pedantic(time.sleep, [0.001], rounds=2)
"""


def test_a_session_saves_compares_and_fails_when_slowed(tmp_path, monkeypatch):
    monkeypatch.delenv("PYTEST_XDIST_WORKER", raising=False)  # which switches benchmarks off
    for name in ("conftest.py", "benchmarks/conftest.py"):
        (tmp_path / "suite" / name).parent.mkdir(exist_ok=True)
        shutil.copy(ROOT / "tests" / name, tmp_path / "suite" / name)
    file = saved(tmp_path / "results.csv", ("extend", "cupy", 10, "us", {"rows": 64}))

    def session(nap, *options):
        (tmp_path / "suite/benchmarks/test_one.py").write_text(SUITE.format(nap=nap))
        command = [sys.executable, "-m", "pytest", "-c", ROOT / "pyproject.toml", "suite"]
        options = ["--benchmark", f"--benchmark-out={file}", *options]
        return subprocess.run([*command, *options], cwd=tmp_path, capture_output=True, text=True)

    options = "--benchmark-save=first", "--benchmark-json=out.json", f"--benchmark-baseline={file}"
    first = session(0.001, *options)
    assert first.returncode == 0, first.stdout
    for expected in "extend, in us", "4 new, 1 worse", "measured on other hardware":
        assert expected in first.stdout
    assert "not used" not in first.stdout + first.stderr
    table = testbed.load_benchmarks(file)
    assert table["unit"].tolist() == ["ms", "us", "x", "%", "s"]
    assert table["value"][1:4].tolist() == [30, 2.5, 11.5]
    assert table["rows"][:2].tolist() == [pd.NA, 64]
    assert table["cpu"].str.endswith("cores").all()
    for same in "out.json", ".benchmarks":
        pd.testing.assert_frame_equal(testbed.load_benchmarks(tmp_path / same), table)
    device = json.loads((tmp_path / "out.json").read_text())["benchmarks"][1]
    assert device["stats"]["data"] == pytest.approx([29e-6, 30e-6, 31e-6])
    assert device["options"]["timer"] == "device_time"
    assert device["extra_info"]["figures"][0]["unit"] == "x"

    slowed = session(0.2, "--benchmark-compare", "--benchmark-compare-fail=min:100%")
    assert slowed.returncode != 0
    assert "Performance has regressed" in slowed.stderr
    assert "cpu (0001_first) - Field 'min'" in slowed.stderr


def test_a_gain_needs_the_same_machine_and_more_than_noise(tmp_path):
    def verdict(value, noise, **machine):
        row = ("time", "cpu", value, "us", {"noise": noise})
        new = saved(tmp_path / "new.csv", row, **{"machine": "one"} | machine)
        return testbed.compare_benchmarks(new, old)["verdict"].item()

    old = saved(tmp_path / "old.csv", ("time", "cpu", 10, "us", {"noise": 0.3}), machine="one")
    assert [verdict(7, 0), verdict(7, 0.2), verdict(14, 0.2)] == ["better", "same", "same"]
    assert verdict(3, 0, machine="two") == verdict(3, 0, cpu="Another CPU") == "unsure"
    old = saved(tmp_path / "old.csv", ("time", "cpu", 10, "us", {}))  # names no machine
    assert [verdict(3, 0), verdict(30, 0)] == ["unsure", "worse"]


@pytest.mark.parametrize("text", ["", "[]", "{}", '{"machine_info": {}, "benchmarks": [{}]}'])
def test_other_json_is_refused(tmp_path, text):
    (tmp_path / "other.json").write_text(text)
    with pytest.raises(testbed.InputError, match="not pytest-benchmark's JSON"):
        testbed.load_benchmarks(tmp_path / "other.json")


def test_results_never_replace_another_file(tmp_path):
    (tmp_path / "mine.csv").write_text("a,b\n")
    with pytest.raises(testbed.InputError, match="that testbed made"):
        saved(tmp_path / "mine.csv", ("time", "cpu", 10, "us", {}))
    assert (tmp_path / "mine.csv").read_text() == "a,b\n"


def test_verdicts_follow_the_unit(tmp_path):
    def results(name, time, rate, steady, only):
        return saved(
            tmp_path / name,
            ("time", "cpu", time, "us", {"rows": 1, "shape": "None"}),
            ("rate", "cpu", rate, "requests/s", {}),
            ("steady", "cpu", steady, "s", {"share": 0.5}),
            ("leaks", "cpu", 0, "blocks", {}),
            (only, "cpu", 1, "s", {}),
        )

    new, old = results("new.csv", 5, 50, 1.05, "added"), results("old.csv", 10, 100, 1, "dropped")
    table = testbed.compare_benchmarks(testbed.load_benchmarks(new), old)
    assert table["verdict"].tolist() == ["better", "worse", "same", "same", "new", "missing"]
    assert table["speedup"][:2].tolist() == [2, 0.5]
    assert table["case"][:3].tolist() == ["rows=1 shape=None", "", "share=0.5"]
    assert testbed.compare_benchmarks(new, old, tolerance=0.01)["verdict"][2] == "worse"


def test_a_folder_loads_whole_and_compares_by_machine(tmp_path):
    saved(tmp_path / "benchmarks-a.csv", ("time", "cupy", 10, "us", {}), gpu="A")
    here = saved(tmp_path / "benchmarks-b.csv", ("time", "cupy", 20, "us", {}), gpu="B")
    assert testbed.load_benchmarks(tmp_path)["gpu"].tolist() == ["A", "B"]
    table = testbed.compare_benchmarks(here, tmp_path)
    assert table[["baseline", "verdict", "same_hardware"]].values.tolist() == [[20, "same", True]]
    elsewhere = saved(tmp_path / "c.csv", ("time", "cupy", 20, "us", {}), gpu="C")
    assert testbed.compare_benchmarks(elsewhere, tmp_path)["baseline"].tolist() == [20]
    with pytest.raises(testbed.InputError, match="measured twice"):
        testbed.compare_benchmarks(tmp_path, here)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "the file is empty"),
        ("a,b\n1,2\n", "no column benchmark"),
        (
            "benchmark,subject,value,unit,cpu,gpu,software,date\nx,y,fast,us,,,,\n",
            ":2: value: 'fast'",
        ),
        ("benchmark,subject,value,unit,cpu,gpu,software,date\nx,,1,us,,,,\n", "subject is empty"),
    ],
)
def test_another_file_is_refused(tmp_path, text, cause):
    (tmp_path / "other.csv").write_text(text)
    with pytest.raises(testbed.InputError, match=cause):
        testbed.load_benchmarks(tmp_path / "other.csv")


def test_a_file_over_the_limit_is_refused(tmp_path):
    with (tmp_path / "huge.csv").open("wb") as file:
        file.truncate(64 * 2**20 + 1)
    with pytest.raises(testbed.InputError, match="larger than the limit of 64 MiB"):
        testbed.load_benchmarks(tmp_path / "huge.csv")


def test_results_load_as_a_spreadsheet_saves_them(tmp_path):
    file = saved(tmp_path / "plain.csv", ("time", "cpu", 2.5, "us", {"on": True, "share": 0.5}))
    header, row = file.read_text().replace(",", ";").replace(".", ",").splitlines()
    fixed = header.replace("benchmark", "Benchmark ")
    (tmp_path / "sheet.csv").write_text(f"Baseline\n\n{fixed};\n{row};\n", "utf-16")
    table = testbed.load_benchmarks(tmp_path / "sheet.csv")
    assert table[["value", "on", "share"]].values.tolist() == [[2.5, True, 0.5]]
    assert table.equals(testbed.load_benchmarks(file))


def test_the_sampler_figure_draws_one_case(tmp_path):
    case = {"device": "gpu", "vocab": 128_256, "dtype": "bfloat16", "filter": "p95"}
    rows = [
        ("sampler", subject, time * size * slower, "us", case | {"rows": size, "shape": shape})
        for subject, time in (("vllm", 9), ("cupy", 2), ("floor", 1))
        for size in (64, 1)
        for shape, slower in (("flat", 5), ("zipf", 1))
    ]
    file = saved(tmp_path / "results.csv", *rows, gpu="A GPU")
    picture = figures.samplers(file)
    lines = {line.get_label(): list(line.get_ydata()) for line in picture.axes[0].lines}
    assert lines == {"ours: cupy": [2, 128], "vllm": [9, 576], "one read of the logits": [1, 64]}
    assert "A GPU" in picture.get_suptitle()
    dots = figures.samplers(file, shape="flat", rows=1).axes[0].lines
    assert [dot.get_xdata()[0] for dot in dots] == [45, 10, 5]
    with pytest.raises(testbed.InputError, match="no case of the sampler has device='cpu'"):
        figures.samplers(file, device="cpu")


def test_the_sampler_report_is_what_its_result_files_give():
    script = runpy.run_path(str(ROOT / "reports/make_samplers.py"))
    assert script["report"](script["load"]()) == (ROOT / "reports/samplers.md").read_text("utf-8")


def test_a_file_of_the_first_release_is_drawn():
    assert len(figures.samplers(ROOT / "reports/sampler-grid-h200.csv").axes) == 4
