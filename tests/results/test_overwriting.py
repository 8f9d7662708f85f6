"""No writer replaces a file that we did not make, and each replaces its own."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import testbed
from testbed.core.errors import InputError
from testbed.core.overwriting import Made, checked_target
from testbed.models.logit_file import LogitFile
from testbed.results.atomic import write_file

ROOT = Path(__file__).parents[2]
STORED = Path(__file__).parent / "stored_run"
SCENARIO = {"model": {"kind": "lengths"}, "workload": {"requests": [{"prompt_len": 4}]}}
ROWS = np.arange(6, dtype=np.float32).reshape(2, 3)


@pytest.mark.parametrize(
    ("write", "name"),
    [
        (testbed.report, "policy.py"),
        (testbed.to_perfetto, "t.json"),
        (testbed.to_perfetto, "t.json.gz"),
    ],
)
def test_a_report_replaces_only_a_report(tmp_path, write, name):
    path = tmp_path / name
    path.write_text("<!DOCTYPE html>\nmine")
    with pytest.raises(InputError, match="that testbed made"):
        write(STORED, path)
    assert path.read_text().endswith("mine")
    path.write_text("")  # as mktemp leaves it
    write(STORED, path)
    kind = Made.REPORT if write is testbed.report else Made.PERFETTO_TRACE
    assert [each for each in Made if each.recognises(path)] == [kind]


def test_a_benchmark_replaces_only_its_own_table(cli, tmp_path):
    path = tmp_path / "mine.csv"
    path.write_text("sampler,us\nmine,1\n")
    command = ["bench", "sampler", "--device", "cpu", "--no-peers", "--out", str(path)]
    assert cli(*command)[0] == 2
    assert path.read_text() == "sampler,us\nmine,1\n"
    assert checked_target(ROOT / "reports/sampler-grid-h200.csv", Made.BENCHMARK_TABLE)


def test_a_file_of_no_kind_is_written_once(tmp_path):
    for _ in range(2):
        write_file(tmp_path / "found.yaml", "seed: 1")
    with pytest.raises(InputError, match="that testbed made"):
        write_file(tmp_path / "found.yaml", "seed: 2")


@pytest.mark.parametrize("mine", [ROWS + 1, np.arange(5), np.array([{}])], ids=str)
def test_saved_logits_replace_no_array_of_the_users(tmp_path, mine):
    np.save(path := tmp_path / "mine.npy", mine)
    before = path.read_bytes()
    with pytest.raises(InputError, match="no logit file that testbed made"):
        LogitFile(path, 3).append(ROWS)
    assert path.read_bytes() == before


def test_saved_logits_replace_ours_and_those_that_the_same_run_left_unmarked(tmp_path):
    np.save(path := tmp_path / "rows.npy", ROWS)
    for rows in ROWS, ROWS[:, :2] + 7:
        file = LogitFile(path, rows.shape[1])
        file.append(rows)
        file.append(rows)
        assert np.load(path).tolist() == 2 * rows.tolist()


@pytest.mark.parametrize("name", ["runs.csv", "sweep.parquet", "sweep.json"])
def test_a_sweep_refuses_a_folder_with_the_users_own_table_before_it_runs(tmp_path, name):
    (tmp_path / "points").mkdir()
    (tmp_path / name).write_text("point,x\n1,2\n")
    with pytest.raises(InputError, match=name):
        testbed.sweep(SCENARIO, out=tmp_path)
    assert (tmp_path / name).read_text() == "point,x\n1,2\n"
    assert not list((tmp_path / "points").iterdir())


@pytest.mark.parametrize("litter", [".DS_Store", "Thumbs.db", "._summary.json"])
def test_a_file_managers_litter_does_not_protect_an_earlier_run(tmp_path, litter):
    folder = shutil.copytree(STORED, tmp_path / "run")
    (folder / litter).write_bytes(b"\0\1")
    assert testbed.run(SCENARIO, "cpu", out=folder).summary == testbed.load(folder).summary


@pytest.mark.parametrize("name", ["summary.json", "chunks.parquet", "workload.parquet"])
def test_a_run_keeps_the_users_file_under_one_of_our_names(tmp_path, name):
    folder = testbed.run(SCENARIO, "cpu", out=tmp_path / "run").path
    (folder / name).write_text("mine")
    with pytest.raises(InputError, match="would replace"):
        testbed.run(SCENARIO, "cpu", out=folder)
    assert (folder / name).read_text() == "mine"
