"""Benchmark results are recorded, loaded and compared."""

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


def test_a_session_saves_its_rows_and_compares_them(tmp_path):
    for name in ("conftest.py", "benchmarks/conftest.py"):
        (tmp_path / "suite" / name).parent.mkdir(exist_ok=True)
        shutil.copy(ROOT / "tests" / name, tmp_path / "suite" / name)
    (tmp_path / "suite/benchmarks/test_one.py").write_text(
        "def test_one(record):\n"
        "    record('extend', 'cpu', 30, 'us', rows=64)\n"
        "    record('replay', 'cpu', 2.5, 's')\n"
    )
    file = saved(tmp_path / "results.csv", ("extend", "cpu", 10, "us", {"rows": 64}))
    options = ["--benchmark", f"--benchmark-out={file}", f"--benchmark-baseline={file}"]
    command = [sys.executable, "-m", "pytest", "-c", ROOT / "pyproject.toml", tmp_path / "suite"]
    printed = subprocess.run(
        [*command, *options], capture_output=True, text=True, check=True
    ).stdout

    assert "extend, in us" in printed
    assert "1 worse, 1 new" in printed
    assert "measured on other hardware" in printed
    table = testbed.load_benchmarks(file)
    assert table["value"].tolist() == [30, 2.5]
    assert table["rows"].tolist() == [64, pd.NA]
    assert table["cpu"].str.endswith("cores").all()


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
