"""Sampler features asked for in a scenario, which checks each request against its run alone."""

import numpy as np
import pytest

import testbed

SETTINGS = {
    "plain": {},
    "bias": {"logit_bias": {5: 1e4}},
    "penalties": {"repetition_penalty": 9, "presence_penalty": 3, "frequency_penalty": 1},
    "ngram": {"no_repeat_ngram_size": 1},
    "min_tokens": {"min_tokens": 4, "logit_bias": {0: 1e4}},
    "allowed": {"allowed_tokens": [3, 39]},
    "logprobs": {"logprobs": "processed", "top_logprobs": 2},
    "joint": {"filter_order": "joint"},
    "rejection": {"algorithm": "rejection"},
}


def run(backend, **overrides):
    common = {"prompt": [1, 2, 3, 4, 5], "max_tokens": 6}
    requests = [{"id": name, "sampling": own, **common} for name, own in SETTINGS.items()]
    requests += [
        {"id": "beams", "beam_width": 2, **common},
        {"id": "samples", "n": 2, **common},
        {"id": "embedding", "embedding": True, **common},
    ]
    scenario = {
        "model": {"vocab_size": 40, "end_token": 0},
        "pool": {"num_blocks": 20, "block_size": 4},
        "sampling": {"temperature": 2, "top_k": 8, "top_p": 0.9},
        "workload": {"requests": requests},
        "checks": "full",
    }
    return testbed.run(scenario, backend, overrides)


@pytest.fixture(scope="module")
def on_cpu():
    return run("cpu")


def test_each_setting_shows_in_its_requests_output(on_cpu):
    rows = on_cpu.requests.set_index("id")
    tokens = rows["tokens"]
    assert set(tokens["bias"]) == {5}
    assert len({1, 2, 3, 4, 5, *tokens["ngram"]}) == 5 + len(tokens["ngram"])
    assert list(tokens["min_tokens"]).index(0) == 4
    assert set(tokens["allowed"]) <= {3, 39}
    scored = rows.loc["logprobs"]
    assert len(scored["logprobs"]) == len(scored["top_tokens"]) == len(scored["tokens"])
    assert scored["cumulative_logprob"] == pytest.approx(np.sum(scored["logprobs"]))
    assert scored["cumulative_logprob"] < 0
    assert len(rows.loc["embedding", "embedding"]) == 8
    assert on_cpu.summary["preemptions"] > 0


def test_back_ends_permuted_rows_and_padding_change_nothing(backend, on_cpu):
    if not backend.real:
        pytest.skip("needs a GPU; the runner's own tests cover the stand-ins")
    other = run(backend, **{"model.permute_logits": True, "scheduler.graph_sizes": [4, 12]})
    assert other.summary["digest"] == on_cpu.summary["digest"]
    assert other.requests["cumulative_logprob"].equals(on_cpu.requests["cumulative_logprob"])
