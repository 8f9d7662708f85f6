"""From a scenario to its requests."""

import itertools
import json

import numpy as np
import pytest
from scipy import stats

from testbed.scenario.read import read_scenario
from testbed.scenario.workload import Workload


def requests_of(workload, **sections):
    scenario = read_scenario({"workload": workload, **sections})
    return Workload(scenario).requests(scenario.model)


def stream(seed=0, **keys):
    keys = {"rate": 100, "count": 6000, "prompt_len": 8} | keys
    return list(requests_of({"streams": [keys]}, seed=seed))


def gaps_s(requests):
    return np.diff([request.arrival_ns for request in requests]) / 1e9


@pytest.mark.parametrize(("keys", "cv"), [({}, 1), ({"arrival": "gamma", "cv": 0.5}, 0.5)])
def test_gaps_have_their_distribution_and_not_one_near_it(keys, cv):
    gaps = gaps_s(stream(**keys))
    assert stats.kstest(gaps, stats.gamma(cv**-2, scale=cv**2 / 100).cdf).pvalue > 1e-3
    assert stats.kstest(gaps, stats.gamma(cv**-2, scale=cv**2 / 115).cdf).pvalue < 1e-3


def test_bursts_keep_the_mean_rate():
    times = [request.arrival_ns for request in stream(arrival="constant", burst=7)]
    assert times == [index // 7 * 70_000_000 for index in range(6000)]


def test_a_duration_ends_a_stream():
    requests = stream(count=None, duration_ms=1000, arrival="constant", start_ms=5)
    assert (len(requests), requests[-1].arrival_ns) == (100, 995_000_000)


@pytest.mark.parametrize(
    ("spec", "mean", "std"),
    [
        ({"min": 11, "max": 20}, 15.5, 2.87),
        ({"kind": "normal", "mean": 200, "std": 30}, 200, 30),
        ({"kind": "lognormal", "mean": 200, "std": 100}, 200, 100),
        ({"kind": "exponential", "mean": 200}, 200, 200),
        ({"kind": "zipf", "max": 2, "exponent": 2}, 1.2, 0.4),
        ({"kind": "choice", "values": [10, 20], "weights": [1, 4]}, 18, 4),
    ],
)
def test_lengths_have_their_mean_and_spread(spec, mean, std):
    lengths = [request.prompt_len for request in stream(prompt_len=spec)]
    assert (np.mean(lengths), np.std(lengths)) == pytest.approx((mean, std), rel=0.05)


def test_the_rate_and_the_count_leave_each_request_as_it_was():
    def facts(**keys):
        requests = stream(prompt_len={"max": 99}, **keys)[:50]
        return [(each.id, each.seed, each.prompt().tolist()) for each in requests]

    assert facts() == facts(rate=7, count=50) != facts(seed=1)


def test_prefixes_are_shared_within_groups_only():
    prompts = [
        each.prompt()
        for each in stream(count=200, prompt_len=24, prefix={"length": 16, "groups": 3})
    ]
    assert len({prompt[:16].tobytes() for prompt in prompts}) == 3
    assert len({prompt[16:].tobytes() for prompt in prompts}) == 200


def test_a_mix_lies_over_the_stream_which_lies_over_the_defaults():
    mix = [{"weight": 3, "sampling": {"temperature": 0}}, {"n": 2}]
    keys = {
        "rate": 1,
        "count": 2000,
        "prompt_len": 1,
        "priority": 4,
        "sampling": {"top_k": 5},
        "mix": mix,
    }
    requests = requests_of(
        {"streams": [keys]}, sampling={"temperature": 0.5, "top_k": 9, "top_p": 0.75}
    )
    options = [request.options for request in requests]
    seen = {
        (x.n, x.priority, x.sampling.temperature, x.sampling.top_k, x.sampling.top_p)
        for x in options
    }
    assert seen == {(1, 4, 0, 5, 0.75), (2, 4, 0.5, 5, 0.75)}
    assert np.mean([each.n == 1 for each in options]) == pytest.approx(0.75, abs=0.03)


def test_a_share_of_requests_is_aborted_within_the_time():
    requests = stream(aborts={"share": 0.25, "within_ms": 2})
    waits = [each.abort_ns - each.arrival_ns for each in requests if each.abort_ns is not None]
    assert len(waits) == pytest.approx(1500, rel=0.1)
    assert 0 <= min(waits) < 10**5 < 19 * 10**5 < max(waits) <= 2 * 10**6


def test_sources_merge_by_time_with_batches_together_and_reused_ids_counted():
    explicit = [
        {"id": "x", "at_ms": 15},
        {"id": "x", "at_ms": 5, "batch": "b"},
        {"id": "y", "at_ms": 5},
        {"id": "z", "at_ms": 5, "batch": "b"},
    ]
    workload = {
        "streams": [{"rate": 100, "arrival": "constant", "count": 2, "prompt_len": 1}],
        "requests": [each | {"prompt_len": 1} for each in explicit],
    }
    order = [(request.id, request.submission) for request in requests_of(workload)]
    assert order == [("s0-0", 0), ("x", 0), ("z", 0), ("y", 0), ("s0-1", 0), ("x", 1)]


def test_a_huge_stream_is_lazy():
    requests = requests_of({"streams": [{"rate": 1, "count": 10**8, "prompt_len": 10**6}]})
    assert [each.id for each in itertools.islice(requests, 2)] == ["s0-0", "s0-1"]


def test_equal_hash_ids_give_equal_tokens_and_others_do_not(tmp_path):
    rows = [[1, 2], [1, 258], [2**70, "1"]]
    lines = [
        {"timestamp": 0, "input_length": 30, "output_length": 1, "hash_ids": ids} for ids in rows
    ]
    (tmp_path / "t.jsonl").write_text("\n".join(map(json.dumps, lines)))
    trace = {"path": tmp_path / "t.jsonl", "hash_block_size": 16}
    a, b, c = (request.prompt() for request in requests_of({"trace": trace}))
    assert a[:16].tolist() == b[:16].tolist()
    assert a[:14].tolist() == c[16:].tolist()
    assert np.mean(a[16:] == b[16:]) < 0.2  # although 2 and 258 are equal modulo the vocabulary


def test_random_prompts_are_uniform_over_the_vocabulary():
    (request,) = requests_of({"requests": [{"prompt_len": 50_000}]}, model={"vocab_size": 37})
    counts = np.bincount(request.prompt())
    assert len(counts) == 37
    assert stats.chisquare(counts).pvalue > 1e-3
