"""The suites of `testbed bench sampler` have their cells, and check outputs before timing them."""

import numpy as np
import pandas as pd
import pytest

import testbed
from testbed.sampling.outside import OutsideSampler, declare
from testbed.sampling.validation import DEFAULTS
from testbed.tools.bench import sampler as bench
from testbed.tools.bench.entries import USER, Entry


@pytest.fixture(autouse=True)
def brief_timings(monkeypatch):
    monkeypatch.setattr("testbed.tools.bench.clocks._CPU_BUDGET_S", 1e-4)


def test_the_sizes_of_the_gpu_suites():
    assert [len(set(bench.suite(name, True))) for name in ("step", "grid")] == [48, 100]


def test_every_case_runs_beside_the_peers_and_is_saved(cli, tmp_path):
    pytest.importorskip("transformers")
    files = "--out", str(tmp_path / "a.csv"), "--benchmark-out", str(tmp_path / "b.csv")
    sizes = "--rows", "9", "--vocab", "999", "--device", "cpu"
    status, printed, _ = cli("bench", "sampler", "--suite", "step,variants", *sizes, *files)
    assert status == 0
    assert "cpu, step suite: " in printed
    assert pd.read_csv(files[1]).ok.all()
    table = testbed.load_benchmarks(files[3]).set_index(["benchmark", "subject", "filter"]).value
    times = table.sort_index()["sampler.step"]
    assert len(times["cpu"]) == 12
    ratio = min(times["torch", "mask"], times["transformers", "mask"]) / times["cpu", "mask"]
    assert table["sampler.step.speedup", "cpu", "mask"] == pytest.approx(ratio, rel=1e-3)
    for bad in ["--suite", "x"], ["--case", "x"], ["--peer", "x"], ["--backend", "x"]:
        assert cli("bench", "sampler", *bad)[0] == 2


@pytest.mark.parametrize(
    ("case", "changes", "note"),
    [
        ("mask", {"allowed_bitmask": None}, "outside the kept set"),
        ("logprob", {"logprobs": "processed"}, "wrong logprob"),
        ("k50_p90", {"top_k": 1}, "always gave the best token"),
        ("draft_tokens", {"draft_len": 1}, "does not end at its first rejected draft"),
        ("plain", {"top_k": -5}, "it raised ValueError"),
    ],
)
def test_a_wrong_step_is_not_timed_and_costs_only_itself(case, changes, note):
    function, more = (testbed.verify, ["draft_tokens"]) if "draft" in case else (testbed.sample, [])

    def entry(changes):
        changed = declare(parameters=[*DEFAULTS, *more])(lambda x, **k: function(x, **k | changes))
        return Entry(USER, OutsideSampler(changed))

    cells = [x for x in bench.suite("step", False, [], [64], [999]) if x.filter == case]
    [[wrong, sound]] = bench.measure(cells, [entry(changes), entry({})])
    assert note in wrong["note"] and np.isnan(wrong["us"])
    assert sound["ok"] and sound["us"] > 0
