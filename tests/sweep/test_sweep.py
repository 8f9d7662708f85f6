"""Sweeps. Most run in this process; `test_executor.py` covers the workers."""

import os
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import testbed
from testbed.core.errors import InputError
from testbed.scenario.cost_schema import Tables
from testbed.sim.cost.profile import Profile
from testbed.tools import executor
from testbed.tools.executor.attempt import attempt
from testbed.tools.sweep import grid, table
from testbed.tools.sweep.shipping import SweepInputs, unpacked
from tests.support.loopback import loopback_cluster

SCENARIO = {
    "model": {"kind": "lengths"},
    "cost": {"kind": "constant", "step_ms": 10},
    "workload": {"streams": [{"rate": 50, "count": 30, "prompt_len": 32, "max_tokens": 10}]},
}
TRACE = "arrived_at,num_prefill_tokens,num_decode_tokens\n0,40,3\n0.5,20,{}\n"


@pytest.fixture
def started(monkeypatch):
    """Runs tasks here, and lists those that were started."""
    started = []

    def run_here(function, tasks, *shared, **_):
        for task in tasks:
            started.append(task)
            yield task, attempt(function, task, shared)

    monkeypatch.setattr(grid, "run_tasks", run_here)
    return started


def sweep(vary=None, scenario=SCENARIO, **options):
    return testbed.sweep(scenario, vary, backend="cpu", **options)


def summary(**overrides):
    return testbed.run(SCENARIO, "cpu", overrides).summary


def test_a_point_has_the_mean_and_students_interval_of_its_seeds(started):
    result = sweep(["scheduler.max_num_seqs=2,8", "pool.prefix_cache=true,false", "seed=3,4,5"])
    assert result.iloc[:, :3].values.tolist() == [
        [n, on, 3] for n in (2, 8) for on in (True, False)
    ]
    waits = [
        summary(seed=seed, scheduler={"max_num_seqs": 2})["ttft_ms"]["p99"] for seed in (3, 4, 5)
    ]
    low, high = stats.t.interval(0.95, 2, np.mean(waits), stats.sem(waits))
    found = result.loc[0, ["ttft_ms.p99_ci_low", "ttft_ms.p99", "ttft_ms.p99_ci_high"]]
    assert found.tolist() == pytest.approx([low, np.mean(waits), high])


@pytest.mark.parametrize("freedom", [1, 2, 3, 4, 9, 30, 1001])
def test_students_t(freedom):
    assert table.t_quantile(freedom) == pytest.approx(stats.t.ppf(0.975, freedom))


def test_a_failed_point_leaves_the_others_and_rejections_show_in_the_share(started, tmp_path):
    result = sweep({"pool.num_blocks": np.array([0, 1, 99])}, out=tmp_path)
    assert result.failed.tolist() == [1, 0, 0]
    assert "pool.num_blocks" in result.error[0]
    assert result.completed_share.tolist()[1:] == [0, 1]
    pd.testing.assert_frame_equal(pd.read_parquet(tmp_path / "sweep.parquet"), result)


def test_a_second_call_runs_only_what_is_missing_or_changed(started, tmp_path):
    trace, out = tmp_path / "t.csv", tmp_path / "out"
    trace.write_text(TRACE.format(5))
    first = sweep({"pool.block_size": [4, 8]}, trace=trace, out=out)
    next((out / "points").iterdir()).write_text("{")
    moved = trace.rename(tmp_path / "moved.csv")
    again = sweep({"pool.block_size": [4, 8, 16]}, trace=moved, out=out)
    assert len(started) == 2 + 2
    pd.testing.assert_frame_equal(again[:2], first)
    moved.write_text(TRACE.format(6))
    assert sweep({"pool.block_size": [4]}, trace=moved, out=out).output_tokens.tolist() == [9]


def test_sections_can_be_varied_and_text_stays_text_in_csv(started, tmp_path):
    sweep(["cost={kind: roofline},{step_ms: 5}", "description==1+1"], out=tmp_path)
    saved = pd.read_csv(tmp_path / "sweep.csv")
    assert saved.cost.tolist() == ['{"kind": "roofline"}', '{"step_ms": 5}']
    assert set(saved.description) == {"'=1+1"}


def test_the_smallest_pool_meets_the_limit_and_one_block_less_does_not(started):
    (blocks,) = sweep(search="pool", limits={"ttft_ms.p99": 30}).min_blocks.astype(int)
    waits = [summary(pool={"num_blocks": size})["ttft_ms"]["p99"] for size in (blocks, blocks - 1)]
    assert waits[0] <= 30 < waits[1]


def test_the_highest_rate_is_the_capacity_of_the_server(started):
    """One sequence at a time, for ten steps of 10 ms."""
    overrides = {"scheduler.max_num_seqs": 1, "workload.streams.0.arrival": "constant"}
    result = sweep(overrides=overrides, search="rate", limits=["ttft_ms.p99<=10"])
    assert 9.9 <= result.max_rate[0] <= 10
    assert not result.at_bound[0]


def test_a_search_says_when_it_found_no_edge(started):
    assert sweep(search="rate", limits="e2e_ms.p99=1e6", between=(1, 99)).at_bound[0]
    assert (
        "even at rate 1, ttft_ms.p50 is"
        in sweep(search="rate", limits="ttft_ms.p50=1", between=(1, 99)).error[0]
    )


def test_the_fewest_replicas_keep_up_with_the_load(started):
    """Each serves one sequence at a time for 100 ms, and one arrives every 22 ms."""
    overrides = {
        "scheduler.max_num_seqs": 1,
        "workload.streams.0": {"arrival": "constant", "rate": 45},
    }
    result = sweep(overrides=overrides, search="replicas", limits=["ttft_ms.p99<=10"])
    assert (result.min_replicas[0], result.at_bound[0]) == (5, False)


@pytest.mark.parametrize(
    ("search", "limit", "overrides", "reason"),
    [
        (
            "replicas",
            "ttft_ms.p99=5",
            [],
            r"even with 256, .* a prompt of \d+ tokens takes 10 ms alone",
        ),
        ("rate", "goodput.share>=0.5", ["goodput.tpot_ms=5"], "each token after .* 10 ms alone"),
        ("rate", "ttft_ms.p99=99", ["pool={num_blocks: 1, block_size: 1}"], "ended as rejected"),
    ],
)
def test_a_limit_that_no_value_meets_gets_its_reason(started, search, limit, overrides, reason):
    (error,) = sweep(overrides=overrides, search=search, limits=limit).error
    assert re.fullmatch(f"no .* meets the limit [^{{}}]*{reason}.*", error)


def test_tables_travel_with_the_meta_yaml_above_them(data):
    inputs = SweepInputs(remote=True)
    cost = {"kind": "tables", "path": str(data / "vllm-rtxpro6000/tp1"), "layers": 32}
    travelling = {"cost": cost}
    inputs.pack(travelling)
    with unpacked(travelling, inputs.contents):
        assert "rtxpro6000" not in cost["path"]
        assert Profile.of(Tables(**cost)).skew() == 0.0543


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"vary": {"seed": range(10**12)}}, "over the limit"),
        ({"vary": {"pool.block_size": 4}}, "a list"),
        ({"vary": {"sampler": ["mine:sample"]}}, "allow-plugins"),
        ({"seeds": 0}, "one or more seeds"),
        ({"search": "pool", "limits": {"ttft.p99": 1}}, "'ttft_ms.p99'"),
        ({"out": Path(__file__).parent}, "no sweep's"),
    ],
)
def test_a_sweep_that_cannot_work_is_refused(started, options, message):
    with pytest.raises(InputError, match=message):
        sweep(**options)


def test_a_dask_cluster_needs_none_of_our_files_and_agrees_with_local_processes(
    tmp_path, monkeypatch
):
    trace = tmp_path / "t.csv"
    trace.write_text(TRACE.format(5))
    options = {"vary": {"pool.block_size": [4, 8]}, "trace": trace}
    local = sweep(**options, workers=1)

    def without_the_trace(*arguments, **keywords):
        os.remove(trace)
        return executor.run_tasks(*arguments, **keywords)

    monkeypatch.setattr(grid, "run_tasks", without_the_trace)
    with loopback_cluster(threads=2) as address:
        pd.testing.assert_frame_equal(sweep(**options, scheduler=address), local)


def test_points_run_again_once_their_plug_in_or_its_helper_is_edited(
    started, tmp_path, monkeypatch
):
    monkeypatch.syspath_prepend(tmp_path)
    policy = "import swept_helper\nclass Policy:\n    def key(self, request): return 0\n"
    (tmp_path / "swept_policy.py").write_text(policy)
    (tmp_path / "swept_helper.py").touch()
    vary, counts = {"scheduler.policy": ["fcfs", "swept_policy:Policy"]}, []
    for edited in "unrelated", "unrelated", "swept_policy", "swept_helper":
        with (tmp_path / f"{edited}.py").open("a") as file:
            file.write("# an edit\n")
        testbed.sweep(SCENARIO, vary, out=tmp_path / "out", allow_plugins=True)
        counts.append(len(started))
    assert counts == [2, 2, 3, 4]


@pytest.mark.parametrize("folder", ["checkout", "site-packages"])
def test_points_run_again_once_their_engine_is_edited(folder, tmp_path, monkeypatch):
    scheduler = tmp_path / folder / "vllm/v1/scheduler.py"
    scheduler.parent.mkdir(parents=True)
    scheduler.touch()
    (tmp_path / folder / "vllm/__init__.py").touch()
    monkeypatch.syspath_prepend(tmp_path / folder)
    engines = []

    def run_on_ours(function, tasks, *shared, **_):
        for task in tasks:
            engines.append(task.data.pop("engine")["kind"])
            yield task, attempt(function, task, shared)

    monkeypatch.setattr(grid, "run_tasks", run_on_ours)
    for source in None, None, "# an edit":
        if source:
            scheduler.write_text(source)
        sweep({"engine.kind": ["builtin", "vllm"]}, out=tmp_path / "out")
    assert engines == ["builtin", "vllm", "vllm"]


def test_a_class_that_no_worker_could_import_travels_to_it():
    class NewestFirst:
        def key(self, request):
            return -request.arrival_ns

    vary, serial = {"scheduler.policy": ["fcfs", NewestFirst]}, {"scheduler.max_num_seqs": 1}
    found = testbed.sweep(SCENARIO, vary, overrides=serial, workers=1)
    assert list(found["failed"]) == [0, 0]
    assert found["ttft_ms.p99"][1] > found["ttft_ms.p99"][0]
