"""Runs on the real SGLang give the built-in engine's tokens, and bad input is named."""

import gc
import os
import socket
import sys
from pathlib import Path

import psutil
import pytest

import testbed
from testbed.core.errors import InputError
from testbed.testing import fuzz

SESSIONS = {
    "model": {"vocab_size": 32, "end_token": 0, "end_rate": 0.03},
    "pool": {"num_blocks": 90, "block_size": 4},
    "scheduler": {"max_num_seqs": 6, "max_num_batched_tokens": 64},
    "checks": "full",
    "workload": {
        "streams": [
            {"count": 8, "rate": 200, "burst": 4, "turns": 2, "think_ms": 300,
             "prompt_len": 24, "max_tokens": 20, "prefix": {"length": 12, "groups": 2}}
        ]
    },
}  # fmt: skip
ONE = {"workload": {"requests": [{"prompt_len": 20, "max_tokens": 4}]}, "pool": {"num_blocks": 64}}
OVERLAP = {"scheduler.steps_in_flight": 2}
HOST = {"name": "host", "num_blocks": 400, "latency_ms": 3}


def run(scenario, overrides=None, engine="sglang"):
    return testbed.run(scenario, "cpu", overrides, engine=engine)


def test_the_azure_trace_gives_the_same_tokens(data):
    trace = {"path": str(data / "traces/AzureLLMInferenceTrace_conv.csv"), "limit": 100}
    ours, theirs = (
        run({"workload": {"trace": trace}}, OVERLAP, engine).summary
        for engine in ("builtin", "sglang")
    )
    assert theirs["token_digest"] == ours["token_digest"]
    assert theirs["engine"]["kind"] == "sglang"
    assert theirs["engine"]["version"].startswith("1.0.")


@pytest.mark.parametrize("steps_in_flight", [1, 2])
@pytest.mark.parametrize(
    ("overrides", "args", "reached"),
    [
        ({}, {}, "cache_hit"),
        ({}, {"SGLANG_UNIFIED_RADIX_TREE_CORE_BACKEND": "python"}, "blocks_replaced"),
        ({}, {"enable_mixed_chunk": True}, "mixed_batch"),
        ({"speculative": {"draft_tokens": 3, "acceptance": 0.6}}, {}, "drafts_rejected"),
        ({"model.kv_groups": ["full", {"window": 8}]}, {}, "window_hit"),
        ({"pool.num_blocks": 40, "pool.tiers": [HOST]}, {}, "tier_hit"),
        ({"replicas": {"count": 2, "router": "cache_aware"}}, {}, "cache_hit"),
    ],
)
def test_each_feature_keeps_the_tokens(overrides, args, reached, steps_in_flight):
    overrides = overrides | {"scheduler.steps_in_flight": steps_in_flight}
    theirs = run(SESSIONS, overrides | {"engine.args": args}).summary
    groups = {key: value for key, value in overrides.items() if key == "model.kv_groups"}
    assert theirs["token_digest"] == run(SESSIONS, groups, "builtin").summary["token_digest"]
    assert theirs["counters"][reached]


@pytest.mark.parametrize("steps_in_flight", [1, 2])
def test_a_retracted_request_goes_on_as_if_alone(steps_in_flight):
    requests = [{"at_ms": at, "prompt_len": 4, "max_tokens": 40} for at in (0, 20, 40)]
    scenario = {
        "pool": {"num_blocks": 20, "block_size": 4},
        "scheduler": {"steps_in_flight": steps_in_flight},
        "checks": "full",
        "workload": {"requests": requests},
    }
    theirs = run(scenario, {"engine.args": {"schedule_conservativeness": 0.01}}).summary
    assert theirs["preemptions"]
    assert theirs["token_digest"] == run(scenario, engine="builtin").summary["token_digest"]


def test_a_run_repeats_exactly():
    overrides = OVERLAP | {"engine.args": {"schedule_policy": "random"}}
    assert len({run(SESSIONS, overrides).summary["digest"] for _ in range(2)}) == 1


def test_the_step_log_counts_shared_blocks():
    requests = [{"at_ms": at, "prompt": list(range(40)), "max_tokens": 8} for at in (0, 20)]
    steps = run(ONE | {"workload": {"requests": requests}}).steps
    assert steps["shared_blocks"].max() == 2


def test_a_lower_priority_value_goes_first():
    requests = [{"id": str(p), "prompt_len": 8, "priority": p} for p in (2, 0, 1)]
    scheduler = {"policy": "priority", "max_num_seqs": 1}
    table = run(ONE | {"workload": {"requests": requests}, "scheduler": scheduler}).requests
    assert table.sort_values("first_token_ms")["id"].tolist() == ["0", "1", "2"]


def test_max_model_len_means_what_it_does_for_our_engine():
    requests = [{"id": str(n), "prompt_len": n, "max_tokens": 9} for n in (25, 29, 31)]
    scenario = ONE | {"workload": {"requests": requests}, "scheduler": {"max_model_len": 30}}
    ours, theirs = (run(scenario, engine=e).summary for e in ("builtin", "sglang"))
    assert theirs["outcomes"] == ours["outcomes"]
    assert theirs["token_digest"] == ours["token_digest"]


def test_ignore_eos_means_what_it_does_for_our_engine():
    """It goes on past the model's end token, and still stops at the request's own tokens."""
    options = {"ends": {}, "goes_on": {"ignore_eos": True}}
    options["stops"] = {"ignore_eos": True, "stop_token_ids": [1, 2]}
    requests = [{"id": k, "prompt_len": 5, "max_tokens": 30} | v for k, v in options.items()]
    model = {"vocab_size": 4, "end_token": 0, "end_rate": 0.3}
    scenario = ONE | {"workload": {"requests": requests}, "model": model}
    ours, theirs = (run(scenario, OVERLAP, engine) for engine in ("builtin", "sglang"))
    assert theirs.summary["token_digest"] == ours.summary["token_digest"]
    outcomes = theirs.requests.set_index("id")["outcome"].to_dict()
    assert outcomes == {"ends": "stop", "goes_on": "length", "stops": "stop"}


def test_kept_arguments_equal_those_that_sglang_resolves(monkeypatch):
    from sglang.srt.server_args import ServerArgs

    from testbed.adapters.sglang import server

    def compared(arguments):
        kept, whole = server_args(arguments), ServerArgs(**arguments)
        whole.resolve_once()
        overlap = {"disable_overlap_schedule": arguments["disable_overlap_schedule"]}
        assert kept.resolved_dict() == whole.resolved_dict() | overlap
        compared.times += 1
        return kept

    server_args, compared.times = server.server_args, 0
    monkeypatch.setattr(server, "server_args", compared)
    reached = fuzz(engine="sglang", seeds=25)
    assert compared.times >= 25 and reached["cache_hit"]


def test_a_prompt_longer_than_the_pool_is_rejected_in_its_words():
    (row,) = run(ONE, {"pool.num_blocks": 4, "pool.block_size": 4}).requests.itertuples()
    assert (row.outcome, row.output_tokens) == ("rejected", 0)
    assert "SGLang: Input length (20 tokens)" in row.reason


def test_a_rejected_prompt_gives_no_token_when_an_abort_overtakes_the_rejection():
    requests = [
        {"id": "runs", "prompt_len": 1, "max_tokens": 9},
        {"id": "long", "at_ms": 20, "prompt_len": 17, "max_tokens": 2, "abort_after_ms": 5},
    ]
    scenario = {
        "pool": {"num_blocks": 22, "block_size": 1},
        "cost": {"kind": "constant", "step_ms": 10},
        "checks": "full",
        "workload": {"requests": requests},
    }
    row = run(scenario, OVERLAP).requests.set_index("id").loc["long"]
    assert (row.outcome, row.output_tokens) == ("aborted", 0)


def test_it_opens_no_socket_and_leaves_the_process_as_it_was(monkeypatch):
    import torch

    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("it connected"))
    run(ONE)  # its first start sets some variables for good
    environment, excepthook = dict(os.environ), sys.excepthook
    before = psutil.Process().net_connections("all")
    run(ONE, {"replicas.count": 2})
    assert psutil.Process().net_connections("all") == before
    assert (dict(os.environ), sys.excepthook) == (environment, excepthook)
    assert torch.is_grad_enabled() and not torch.is_inference_mode_enabled()
    assert not torch.distributed.is_initialized()


@pytest.mark.parametrize(
    ("overrides", "named"),
    [
        ({"scheduler.policy": "sjf"}, "scheduler.policy"),
        ({"scheduler.preemption": "lowest_priority"}, "scheduler.preemption"),
        ({"scheduler.max_num_batched_tokens": 8}, "max_num_batched_tokens"),
        ({"replicas.prefill": 1}, "replicas.prefill"),
        ({"model.kv_groups": [{"window": 8}]}, "model.kv_groups"),
        ({"model.kv_groups": ["full", {"window": 2048}]}, "SWA pool"),
        ({"pool.tiers": [HOST | {"failure_rate": 0.1}]}, "failure_rate"),
        ({"engine.args": {"page_size": 4}}, "set pool.block_size"),
        ({"engine.args": {"port": 1}}, "engine.args.port"),
        ({"engine.args": {"enable_unified_memory": True}}, "enable_unified_memory"),
        ({"engine.args": {"schedule_policy": "best"}}, "one of lpm"),
        ({"engine.args": {"schedule_conservativeness": -1}}, "non-negative"),
        ({"engine.args": {"schedule_conservativeness": "low"}}, "schedule_conservativeness"),
        ({"engine.args": {"SGLANG_SWA_EVICTION_INTERVAL": "x"}}, "SWA_EVICTION_INTERVAL"),
    ],
)
def test_what_it_cannot_honour_is_refused_by_name(overrides, named):
    with pytest.raises(InputError, match=named):
        run(ONE, overrides)


def test_an_unknown_version_is_refused(monkeypatch):
    from testbed.adapters.sglang import version

    version()
    monkeypatch.setattr("sglang.__version__", "9.0.0")
    with pytest.raises(InputError, match=r"SGLang 1\.0, and Python imports SGLang 9\.0\.0"):
        version.__wrapped__()


def test_a_run_with_hicache_leaves_no_cache_behind():
    path = Path(__file__).parents[3] / "reports/sglang/load-overdraws-window.yaml"

    def caches():
        gc.collect()
        return sum(type(each).__name__ == "UnifiedRadixCache" for each in gc.get_objects())

    counts = []
    for _ in range(2):  # SGLang's globals may keep the last
        testbed.run(path, "cpu", {"workload.requests.0.at_ms": 2000})
        counts.append(caches())
    assert counts[0] == counts[1]


def test_a_configuration_that_the_eviction_policy_does_not_take_is_named():
    args = {"radix_eviction_policy_config": {"threshold": 8}}
    args |= {"SGLANG_UNIFIED_RADIX_TREE_CORE_BACKEND": "python"}
    with pytest.raises(InputError, match=r"radix_eviction_policy_config: .*takes no arguments"):
        testbed.run(SESSIONS | {"engine": {"kind": "sglang", "args": args}}, "cpu")
