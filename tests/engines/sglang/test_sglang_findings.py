"""The fuzzer passes on SGLang as it is, and each listed finding has a control that passes."""

import importlib.util
from pathlib import Path

import pytest
from ruamel.yaml import YAML

import testbed
from testbed.adapters.sglang.findings import KNOWN
from testbed.core.errors import InvariantError
from testbed.testing import fuzz

REPORTS = Path(__file__).parents[3] / "reports/sglang"
CONTROLS = {
    "prompt-fills-pool": {"pool.num_blocks": 514},
    "hit-blocks-admission": {"scheduler.max_num_batched_tokens": 4096},
    "no-chunk-fits": {"pool.num_blocks": 4000},
    "chunk-starves-itself": {"scheduler.steps_in_flight": 1},
    "abort-past-max-tokens": {"speculative.acceptance": 0},
    "ignore-eos-never-fits": {"workload.requests.0.ignore_eos": False},
    "abort-then-retraction": {"events.0.reset_cache": "idle"},
    "chunk-aborts-decode": {"scheduler.steps_in_flight": 1},
    "store-aborts-decode": {"pool.tiers": []},
    "load-overdraws-window": {"pool.tiers": []},
    "nan-cached-as-stop": {"scheduler.steps_in_flight": 1},
}


@pytest.mark.parametrize("name", [finding.name for finding in KNOWN])
def test_a_finding_is_recognised_as_itself_alone(name):
    path = REPORTS / f"{name}.yaml"
    with pytest.raises(InvariantError) as caught:
        testbed.run(path, "cpu")
    error = caught.value
    listed = [f for f in KNOWN if error.invariant in f.invariants and f.explains(error, {})]
    assert [finding.name for finding in listed] == [name]
    outcomes = testbed.run(path, "cpu", CONTROLS[name]).summary["outcomes"]
    assert (outcomes["error"], outcomes["rejected"]) == (name == "nan-cached-as-stop", 0)


def test_a_finding_is_recognised_after_a_step_without_rows():
    events = [{"at_ms": 0, "reset_cache": "idle"}, {"at_ms": 20, "nan_logits": "a"}]
    overrides = {"events": events, "workload.requests.0.at_ms": 20}
    with pytest.raises(InvariantError) as caught:
        testbed.run(REPORTS / "nan-cached-as-stop.yaml", "cpu", overrides)
    assert [f.name for f in KNOWN if f.explains(caught.value, {})] == ["nan-cached-as-stop"]


def test_a_campaign_finds_only_what_is_listed():
    reached = fuzz(engine="sglang", seeds=200)
    wanted = "recomputed", "preempted_in_flight", "window_hit", "tier_hit", "cache_reset"
    assert [state for state in wanted if not reached[state]] == []


def test_a_campaign_sees_a_lock_that_is_never_released(monkeypatch):
    testbed.run(REPORTS / "abort-past-max-tokens.yaml", "cpu", {"speculative.acceptance": 0})
    cache = "sglang.srt.mem_cache.unified_radix_cache.UnifiedRadixCache"
    monkeypatch.setattr(f"{cache}.unlock", lambda self, lock: None)
    with pytest.raises(AssertionError, match="locked, and in no table"):
        fuzz(engine="sglang", seeds=20)


def test_each_planted_fault_fits_the_source():
    package = Path(importlib.util.find_spec("sglang").origin).parent
    for name, fault in YAML(typ="safe").load(REPORTS / "faults.yaml").items():
        assert (package / fault["file"]).read_text("utf-8").count(fault["old"]) == 1, name


def test_a_pause_must_retract_every_request(monkeypatch):
    path, no_abort = (
        REPORTS / "abort-then-retraction.yaml",
        {"workload.requests.0.abort_after_ms": None},
    )
    assert testbed.run(path, "cpu", no_abort).summary["preemptions"] == 1
    monkeypatch.setattr("sglang.srt.managers.scheduler.Scheduler._retract_batches", lambda *_: None)
    with pytest.raises(InvariantError, match="reset_preempts_all"):
        testbed.run(path, "cpu", no_abort)
