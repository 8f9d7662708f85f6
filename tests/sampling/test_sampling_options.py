"""Banned words, vLLM's order of filters, and values at the ends of their ranges."""

import subprocess
import sys

import numpy as np
import pytest

import testbed
from testbed.sampling import reference
from tests.support.sampling import awkward_rows, kept, mixed_filters, rows_of


@pytest.mark.parametrize(
    "parameters",
    [{"temperature": 1e-12}, {"temperature": [1e-7, 0]}, {"top_p": 0}, {"top_p": np.zeros(2)}],
)
def test_the_coldest_settings_take_the_best_token(sampler, parameters):
    assert sampler.probs(rows_of([1, 3, 2], [3, 3, 2]), **parameters).tolist() == [
        [0, 1, 0],
        [1, 0, 0],
    ]


@pytest.mark.parametrize("name", ["top_k", "top_p", "min_p"])
def test_none_turns_a_filter_off(name):
    logits = rows_of([1, 3, 2], [1, 3, 2])
    for value in None, [None, None]:
        assert (testbed.probs(logits, **{name: value}) == testbed.probs(logits)).all()


def test_a_bad_word_is_never_completed(sampler):
    logits, history = rows_of([0, 0, 0, 0, 0, 9, 8, 0]), []
    for _ in range(3):
        history += sampler(
            logits, temperature=0, history=history, bad_words=[[5, 5]]
        ).tokens.tolist()
    assert history == [5, 6, 5]


@pytest.mark.parametrize(
    ("words", "banned"),
    [
        ([[3]], [{3}, {3}]),
        ([], [set(), set()]),
        ([[1, 2, 0], [2, 3], [0, 1, 2, 1], [1, 2]], [{0, 3}, {2}]),
        (np.array([[1, 2, 0], [2, 3, -1]]), [{0, 3}, set()]),
        ([[[2, 0]], None], [{0}, set()]),
        ([[], [[1, 1], [0]]], [set(), {0, 1}]),
        (np.array([[[2, 0]], [[3, -1]]]), [{0}, {3}]),
    ],
)
def test_the_forms_of_bad_words(sampler, words, banned):
    given = {"history": [[1, 2], [1]], "bad_words": words}
    for probs in sampler.probs, reference.probs:
        assert [
            {0, 1, 2, 3} - kept(row) for row in probs(np.zeros((2, 4), "f4"), **given)
        ] == banned


def test_min_p_first_takes_top_p_of_what_min_p_kept(quick, rng):
    logits, filters = np.log(rows_of([0.4, 0.3, 0.1, 0.1, 0.1])), {"top_p": 0.5, "min_p": 0.5}
    assert kept(quick.probs(logits, **filters)[0]) == {0, 1}
    assert kept(quick.probs(logits, **filters, filter_order="min_p_first")[0]) == {0}
    for _ in range(6):
        logits = awkward_rows(rng, 1100)
        filters = mixed_filters(rng, len(logits), 1100) | {"filter_order": "min_p_first"}
        filters["min_p"] = rng.choice([0, 0.002, 0.3], len(logits))
        distance = abs(quick.probs(logits, **filters) - reference.probs(logits, **filters)).sum(1)
        assert distance.max() < 1e-4


def test_every_float16_is_widened_exactly():
    halves = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    logits = np.stack([halves, np.zeros_like(halves)], 1)
    wide = halves[np.isfinite(halves)].reshape(-1, 992)
    for rows in logits, wide, wide[:, ::3]:
        options = {"logprobs": "raw", "top_logprobs": rows.shape[1], "seed": 0}
        ours, wanted = (testbed.sample(x, **options) for x in (rows, rows.astype(np.float32)))
        assert np.array_equal(ours.top_logprobs, wanted.top_logprobs)


def test_masked_logits_are_refused():
    masked = np.ma.array(np.float32([[[1, 9, 2]]]), mask=[0, 1, 0])
    for call in (
        lambda: testbed.sample(masked[0]),
        lambda: testbed.probs(masked[0]),
        lambda: testbed.verify(masked, [[]]),
        lambda: testbed.verify(np.zeros((1, 2, 3), "f4"), [[0]], masked),
    ):
        with pytest.raises(TypeError, match="logits is a masked array"):
            call()
    assert testbed.sample(np.ma.array(masked.data[0]), top_k=1).tokens.tolist() == [1]


@pytest.mark.parametrize("before", ["", "draw()"])
def test_a_thread_samples_after_the_main_one_has_ended(before):
    program = f"""
import threading, numpy as np, testbed
def draw():
    return testbed.sample(np.zeros((16, 100_000), np.float32), top_k=1).tokens.sum()
def late():
    threading.main_thread().join()
    print(draw())
{before}
threading.Thread(target=late).start()
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("0\n", "")


@pytest.mark.parametrize("algorithm", ["inverse_cdf", "rejection"])
def test_a_scenario_takes_the_same_settings(algorithm):
    def digest(**sampling):
        stream = {"rate": 10, "count": 3, "prompt_len": 4, "max_tokens": 20}
        scenario = {"workload": {"streams": [stream]}, "sampling": sampling, "checks": "full"}
        summary = testbed.run(scenario, "cpu", {"sampling.algorithm": algorithm}).summary
        return summary["token_digest"]

    assert digest(temperature=1e-12) == digest(top_p=0) == digest(temperature=0)
    filters = {"top_p": 0.5, "min_p": 0.3, "temperature": 3}
    assert digest(**filters, filter_order="min_p_first") != digest(**filters)
