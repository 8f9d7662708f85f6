"""Runs on the real vLLM give its recorded steps, and the built-in engine's tokens."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

import testbed
from testbed.core.errors import InputError

ROOT = Path(__file__).parents[3]
COLUMNS = ["first_token_ms", "finish_ms", "preemptions", "cached_tokens"]
STREAM = {"rate": 50, "count": 30, "prompt_len": {"min": 20, "max": 200}, "max_tokens": 20}
BUSY = {
    "pool": {"num_blocks": 60},
    "scheduler": {"max_num_batched_tokens": 64},
    "sampling": {"temperature": 0.8, "top_k": 20},
    "workload": {"streams": [STREAM | {"prefix": {"length": 16, "groups": 2}}]},
}
WINDOW = {"model.kv_groups": ["full", {"window": 24}]}
DRAFTS = {"speculative": {"draft_tokens": 3, "acceptance": 0.7}}
TIER = {"name": "host", "num_blocks": 500, "latency_ms": 5}
SYNC_LOADS = {"engine.args.kv_transfer_config.kv_connector_extra_config.sync_load_budget_bytes": 99}


def on_vllm(scenario, overrides=None, **options):
    return testbed.run(scenario, "cpu", overrides, engine="vllm", **options)


@pytest.mark.parametrize("steps_in_flight", [1, 2])
def test_the_recorded_cases(data, steps_in_flight):
    for line in (data / "vllm-steps.jsonl").read_text().splitlines():
        case = json.loads(line)
        run = on_vllm(case["scenario"], {"scheduler.steps_in_flight": steps_in_flight})
        found = dict(zip(run.requests["id"], run.requests[COLUMNS].values.tolist(), strict=True))
        assert found == case[str(steps_in_flight)]


def test_azure_requests_give_the_built_in_tokens(data):
    trace = {"path": str(data / "traces/AzureLLMInferenceTrace_conv.csv"), "limit": 2000}
    overrides = {"workload": {"trace": trace}}
    theirs, ours = on_vllm("chat", overrides).summary, testbed.run("chat", "cpu", overrides).summary
    assert theirs["engine"]["kind"] == "vllm"
    assert theirs["outcomes"]["length"] == 2000
    assert theirs["token_digest"] == ours["token_digest"]


@pytest.mark.parametrize(
    "features",
    [
        {"scheduler.steps_in_flight": 2} | DRAFTS | WINDOW,
        DRAFTS | {"engine.args.speculative_config.method": "eagle"},
        {"pool.tiers": [TIER | {"failure_rate": 0.3}], "scheduler.steps_in_flight": 2},
        {"replicas": {"count": 2, "prefill": 1, "router": "cache_aware"}, "pool.tiers": [TIER]},
        {"model.kv_groups": ["full", "mamba"], "engine.args.prefix_match_unit": 4},
    ],
    ids=["async drafts and windows", "eagle", "failing tier", "replicas", "mamba"],
)
def test_features_change_no_token(features):
    has_window = features.get("model.kv_groups") == WINDOW["model.kv_groups"]  # they change tokens
    plain = testbed.run(BUSY, "cpu", WINDOW if has_window else {}).summary
    run = on_vllm(BUSY, features | {"checks": "full"}).summary
    assert run["token_digest"] == plain["token_digest"]


def test_every_back_end_gives_one_digest(gpu_backend):
    overrides = {"workload.streams.0.count": 2, "workload.streams.0.max_tokens": 3}
    theirs = testbed.run(BUSY, gpu_backend, overrides, engine="vllm").summary
    assert theirs["digest"] == on_vllm(BUSY, overrides).summary["digest"]


def test_its_offloading_connector_serves_what_a_reset_dropped():
    prompt = list(range(40))
    requests = [{"prompt": prompt, "max_tokens": 1, "at_ms": at_ms} for at_ms in (0, 200)]
    events = [{"at_ms": 100, "reset_cache": "idle"}]
    scenario = {"pool": {"tiers": [TIER]}, "workload": {"requests": requests}, "events": events}
    assert on_vllm(scenario).summary["cached_tokens_by_tier"] == {"device": 0, "host": 32}


@pytest.mark.parametrize(("max_tokens", "outcome"), [(2, "length"), (3, "error")])
def test_accepted_drafts_come_through_before_a_draw_that_fails(max_tokens, outcome):
    sampling = {"allowed_tokens": [0, 1], "no_repeat_ngram_size": 1}  # no third token is left
    request = {"prompt": [9], "max_tokens": max_tokens, "sampling": sampling}
    scenario = {"speculative": {"draft_tokens": 2, "acceptance": 1}, "checks": "full"}
    (result,) = on_vllm(scenario | {"workload": {"requests": [request]}}).requests.itertuples()
    assert (result.outcome, sorted(result.tokens)) == (outcome, [0, 1])


def test_a_replica_may_die_while_the_step_after_a_stop_waits_for_a_store():
    late = {"id": "e", "at_ms": 1, "prompt_len": 5, "max_tokens": 1, "timeout_ms": 10, "retries": 1}
    stream = {"count": 1, "concurrency": 1, "prompt_len": 7, "max_tokens": 2}
    groups = ["full", "mamba"]
    scenario = {
        "model": {"vocab_size": 128, "end_token": 0, "end_rate": 0.3, "kv_groups": groups},
        "pool": {"block_size": 4, "tiers": [{"name": "host", "num_blocks": 3}]},
        "scheduler": {"policy": "priority", "steps_in_flight": 2, "preemption": "lowest_priority"},
        "cost": {"kind": "constant"},
        "workload": {"streams": [stream], "requests": [late]},
        "events": [{"at_ms": 30, "kill_replica": 0}],
        "checks": "full",
    }
    run = on_vllm(scenario, {"engine.args.prefix_match_unit": 1})
    assert sorted(run.requests["outcome"]) == ["stop", "timeout"]


def test_args_reach_its_configuration():
    requests = [{"prompt_len": 100, "max_tokens": 1}] * 2
    overrides = {"engine.args.long_prefill_token_threshold": 32}
    run = on_vllm({"workload": {"requests": requests}}, overrides)
    assert run.steps["batch_tokens"].tolist() == [64, 64, 64, 8]


@pytest.mark.parametrize(
    ("overrides", "named"),
    [
        ({"scheduler.policy": "sjf"}, "scheduler.policy"),
        ({"scheduler.policy": "priority"}, "scheduler.preemption"),
        ({"scheduler.max_model_len": 10_000}, "pool.num_blocks"),
        ({"pool.eviction": "lfu"}, "pool.eviction"),
        ({"pool.tiers": [TIER, TIER | {"name": "storage"}]}, "pool.tiers"),
        ({"model.kv_groups": ["full", "full"]}, "model.kv_groups"),
        ({"workload.streams.0.beam_width": 2}, "beam_width"),
        ({"engine.args.watermark": 2}, "watermark"),
        ({"engine.args.waterline": 0.1}, "engine.args.waterline"),
        ({"engine.args.max_num_seqs": 4}, "scheduler.max_num_seqs"),
        ({"engine.args.scheduler_cls": "mine.Scheduler"}, "allow.plugins"),
        ({"engine.args.kv_transfer_config.kv_connector": "NixlConnector"}, "kv_connector"),
        ({"pool.tiers": [TIER | {"failure_rate": 0.1}]} | SYNC_LOADS, "sync_load_budget_bytes"),
    ],
)
def test_what_it_cannot_honour_is_named(overrides, named):
    with pytest.raises(InputError, match=named):
        on_vllm(BUSY, overrides)


NO_CONNECTION = """
import sys, testbed
seen = []
watched = ("socket.connect", "socket.getaddrinfo", "socket.sendto", "socket.gethostbyname")
sys.addaudithook(lambda event, arguments: event in watched and seen.append(event))
overrides = {"speculative": {"draft_tokens": 2, "acceptance": 0.5}, "replicas.prefill": 1}
overrides |= {"engine.args.speculative_config.method": "eagle", "workload.streams.0.count": 3}
overrides |= {"pool.tiers": [{"name": "host", "num_blocks": 100}]}
testbed.run("chat", "cpu", overrides, engine="vllm")
print(seen)
"""


def test_it_opens_no_connection_and_prints_nothing():
    command = [sys.executable, "-c", NO_CONNECTION]
    assert subprocess.check_output(command, cwd=ROOT, text=True) == "[]\n"


def test_with_a_window_of_one_token_a_miss_is_no_failure():
    overrides = {"model.kv_groups": ["full", {"window": 1}], "checks": "full"}
    run = on_vllm(BUSY, overrides)
    assert (
        run.summary["token_digest"] == testbed.run(BUSY, "cpu", overrides).summary["token_digest"]
    )
