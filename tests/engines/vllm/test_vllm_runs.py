"""Runs on the real vLLM give its recorded steps, and the built-in engine's tokens."""

import json

import pytest

import testbed

VLLM = {"engine.kind": "vllm"}
COLUMNS = ["first_token_ms", "finish_ms", "preemptions", "cached_tokens"]


@pytest.mark.parametrize("steps_in_flight", [1, 2])
def test_the_recorded_cases(data, steps_in_flight):
    for line in (data / "vllm-steps.jsonl").read_text().splitlines():
        case = json.loads(line)
        overrides = VLLM | {"scheduler.steps_in_flight": steps_in_flight}
        table = testbed.run(case["scenario"], "cpu", overrides).requests.set_index("id")
        found = {name: row.tolist() for name, row in table[COLUMNS].iterrows()}
        assert found == case[str(steps_in_flight)]
