"""Our scheduler against what vLLM 0.35's own gave for 150 small scenarios."""

import json

import pytest

import testbed

COLUMNS = ["first_token_ms", "finish_ms", "preemptions", "cached_tokens"]


@pytest.mark.parametrize("steps_in_flight", [1, 2])
def test_it_schedules_as_vllm(data, steps_in_flight):
    cases = [json.loads(line) for line in (data / "vllm-steps.jsonl").read_text().splitlines()]
    overrides, wrong = {"scheduler.steps_in_flight": steps_in_flight}, []
    for number, case in enumerate(cases):
        requests = testbed.run(case["scenario"], "cpu", overrides).requests
        found = dict(zip(requests.id, requests[COLUMNS].to_numpy().tolist(), strict=True))
        if found != case[str(steps_in_flight)]:
            wrong.append(number)
    assert (len(cases), wrong) == (150, [])
