"""What the summary says of the model, of memory, and of what is not priced."""

import json

import pytest

import testbed
from testbed.core.errors import InputError
from testbed.scenario.presets import MODELS
from testbed.scenario.read import read_scenario

ONE = {"model": {"kind": "lengths"}, "workload": {"requests": [{"prompt_len": 9, "max_tokens": 2}]}}


def notes(*overrides):
    return "\n".join(testbed.run(ONE, "cpu", overrides).summary["notes"])


def blocks(*overrides):
    return read_scenario(ONE, ["pool.num_blocks=auto", *overrides]).pool.num_blocks


def test_the_summary_names_the_deployment():
    summary = testbed.run(ONE, "cpu", ["cost={model: mixtral-8x7b, tensor_parallel: 4}"]).summary
    deployment = summary["deployment"]
    assert round(deployment["parameters"] / 1e8) == 467
    assert round(deployment["active_parameters"] / 1e8) == 129
    assert (deployment["kv_bytes_per_token"], summary["notes"]) == (131_072, [])


def test_auto_gives_about_the_pool_of_real_servers():
    assert blocks("cost.gpu=rtx4090") == pytest.approx(2587, rel=0.04)
    assert blocks("cost.gpu=rtxpro6000") == pytest.approx(36_578, rel=0.04)
    assert blocks("cost.kv=fp8") == pytest.approx(2 * blocks(), abs=1)


def test_auto_sets_room_aside_for_windows_and_states(data):
    gpt_oss = f"cost={{gpu: h200, model: {data}/configs/gpt-oss-120b.json}}"
    few, many = (blocks(gpt_oss, f"scheduler.max_num_seqs={n}") for n in (1, 1001))
    assert few - many == pytest.approx(1000 * 128 / 16, abs=1)  # half of its layers have a window
    qwen = f"cost.model={data}/configs/Qwen3.5-27B.json"
    assert blocks(qwen) == pytest.approx(blocks(qwen, "scheduler.max_num_seqs=1") / 2, rel=0.02)
    assert "recurrent states of 71 sequences" in notes(qwen, "pool.num_blocks=auto")


def test_a_tier_is_sized_by_its_memory():
    scenario = read_scenario(ONE, ["pool.tiers=[{name: host, memory_gib: 2}]"])
    assert scenario.pool.tiers[0].num_blocks == 1024


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["cost={gpu: l4, model: llama-3.1-70b}"], "llama-3.1-70b does not fit on 1 l4"),
        (["cost.model=Qwen/Qwen3-32B"], "on the hub, download the config.json"),
        (["cost={kind: constant}"], "`auto` needs the GPU"),
        (["version=1", "cost.kv=fp8"], "cost.kv: needs `version: 2`"),
    ],
)
def test_a_pool_that_cannot_be_sized_is_refused(overrides, message):
    with pytest.raises(InputError, match=message):
        blocks(*overrides)


@pytest.mark.parametrize(
    ("overrides", "note"),
    [
        (["cost={gpu: l4, model: llama-3.1-70b}"], "does not fit on 1 l4"),
        (["cost.gpu=rtx4090"], "the pool takes 58.7 GB of each GPU, but the weights leave 9.2 GB"),
        (["cost.model=llama-3.2-1b", "cost.tensor_parallel=3"], "split 32 attention heads"),
        (["cost.tensor_parallel=16"], "priced as one node"),
        (["cost.model=llama-2-7b", "workload.requests.0.prompt_len=4095"], "context length"),
        (["version=1", "cost.tensor_parallel=2"], "does not price communication"),
    ],
)
def test_what_a_real_server_would_not_do_is_noted(overrides, note):
    assert note in notes(*overrides)


def test_a_checkpoint_that_expects_fp8_kv_is_noted(tmp_path):
    stated = {"quant_algo": "FP8", "kv_cache_quant_algo": "FP8"}
    config = MODELS["llama-3.1-8b"] | {"quantization_config": stated}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert "cost.kv sets it" in notes(f"cost.model={tmp_path}")
    assert not notes(f"cost.model={tmp_path}", "cost.kv=fp8")


def test_tables_of_several_gpus_without_a_link_are_noted(data):
    cost = f"cost={{kind: tables, path: {data}/vllm-rtx4090/tables, layers: 32}}"
    assert "communication is not priced" in notes(cost, "cost.tensor_parallel=2")


@pytest.mark.parametrize("version", [1, 2])
def test_a_stored_run_of_either_version_replays(tmp_path, version):
    changes = {"version": version, "pool.num_blocks": "auto", "cost.tensor_parallel": 2}
    stored = testbed.run(ONE, "cpu", changes, out=tmp_path / "run")
    assert stored.scenario["cost"]["overhead_ms"] == {1: 0.5, 2: 0.2}[version]
    assert testbed.run(tmp_path / "run", "cpu").summary["digest"] == stored.summary["digest"]


def test_cache_aware_spreads_what_prefix_aware_piles_on_one_replica():
    stream = {"rate": 60, "count": 600, "prompt_len": 2000, "max_tokens": 100}
    workload = {"streams": [stream | {"prefix": {"length": 16}}]}
    scenario = ONE | {"workload": workload, "replicas": {"count": 4}}
    even, spread, piled = (
        testbed.run(scenario, "cpu", {"replicas.router": router}).summary
        for router in ("round_robin", "cache_aware", "prefix_aware")
    )
    assert spread["ttft_ms"]["p99"] < 1.1 * even["ttft_ms"]["p99"]
    assert spread["notes"] == []
    assert "left a replica idle" in piled["notes"][0]


def test_cache_aware_keeps_a_session_on_its_replica():
    stream = {"rate": 20, "count": 30, "turns": 4, "prompt_len": 800, "max_tokens": 20}
    replicas = {"count": 4, "router": "cache_aware"}
    rows = testbed.run(ONE | {"workload": {"streams": [stream]}, "replicas": replicas}).requests
    assert set(rows.groupby("session").replica.nunique()) == {1}
    assert rows.replica.nunique() == 4
