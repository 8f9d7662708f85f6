"""Each listed finding fails as reports/vllm.md says, and its control passes."""

from pathlib import Path

import pytest

import testbed
from testbed.adapters.vllm.findings import KNOWN
from testbed.core.errors import InvariantError
from testbed.scenario.read import Draft
from testbed.tools.fuzz.trial import try_scenario

FOLDER = Path(__file__).parents[3] / "reports/vllm"
CONTROLS = {
    "window_after_whole_load": {"workload.requests.0.prompt_len": 144},
    "load_reserves_no_window": {"pool.num_blocks": 400},
    "load_reserves_no_copy": {"pool.num_blocks": 11},
    "withdrawn_victim": {"scheduler.policy": "fcfs", "scheduler.preemption": "last_admitted"},
    "chained_copies": {"engine.args.prefix_match_unit": 512},
    "drafts_keep_a_load_out": {"pool.num_blocks": 17},
    "failed_load_blocks_queue": {"events": []},
    "mamba_load_overdraws_pool": {"pool.num_blocks": 6},
    "mamba_load_overtakes": {"scheduler.policy": "fcfs", "scheduler.preemption": "last_admitted"},
    "urgent_load_overtakes": {"engine.args.scheduler_reserve_full_isl": True},
    "lookahead_outgrows_window": {"pool.num_blocks": 26},
    "mamba_chunk_never_aligns": {"scheduler.max_num_batched_tokens": 513},
    "partial_hit_never_fits": {"engine.args.prefix_match_unit": 256},
    "one_token_load_repeats": {
        "workload.requests.0.prompt": [7, 8],
        "workload.requests.1.prompt": [7, 8],
    },
    "threshold_cuts_padding": {"engine.args.long_prefill_token_threshold": 4},
}
NAMES = [finding.name for finding in KNOWN]


@pytest.mark.parametrize("name", NAMES)
def test_a_finding_is_recognised_as_itself_alone(name):
    with pytest.raises(InvariantError) as failure:
        testbed.run(FOLDER / f"{name}.yaml", "cpu")
    error, data = failure.value, Draft.of(FOLDER / f"{name}.yaml").data
    matching = [
        f.name for f in KNOWN if error.invariant in f.invariants and f.explains(error, data)
    ]
    assert matching == [name]


@pytest.mark.parametrize("name", NAMES)
def test_its_control_passes(name):
    run = testbed.run(FOLDER / f"{name}.yaml", "cpu", CONTROLS[name])
    assert set(run.requests["outcome"]) == {"length"}


def test_a_partial_hit_that_was_loaded_never_fits_either():
    requests = [
        {"id": "a", "prompt_len": 2, "max_tokens": 1},
        {"id": "b", "prompt_len": 2, "max_tokens": 2, "timeout_ms": 40, "retries": 1},
        {"id": "e", "prompt_len": 2, "max_tokens": 3},
    ]
    data = {
        "engine": {"kind": "vllm", "args": {"prefix_match_unit": 1}},
        "model": {"kv_groups": ["full", "mamba"]},
        "pool": {"block_size": 3, "num_blocks": 4, "tiers": [{"name": "host", "num_blocks": 4}]},
        "cost": {"kind": "constant"},
        "workload": {"requests": requests},
        "checks": "full",
    }
    assert try_scenario(data, ("cpu",)).known == "partial_hit_never_fits"


def test_a_mamba_load_overdraws_the_watermark_too():
    overrides = {"pool.num_blocks": 6, "engine.args.watermark": 0.2}
    data = Draft.of(FOLDER / "mamba_load_overdraws_pool.yaml").changed(overrides).data
    data["workload"]["trace"]["path"] = str(FOLDER / "mamba_load_overdraws_pool.jsonl")
    verdict = try_scenario(data, ("cpu",))
    assert (verdict.invariant, verdict.known) == ("step_within_limits", "mamba_load_overdraws_pool")
