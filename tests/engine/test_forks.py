"""Parallel samples and beam search. `checks: full` compares every result with its run alone."""

import numpy as np
import pytest

from testbed.core.plan import Candidates
from testbed.scheduler.beam_search import BeamSearch
from tests.support.runs import column, digests, request, simulate


def test_samples_of_one_seed_differ_and_repeat():
    runs = [simulate(request(name, n=4, prompt=[1, 2], sampling={"seed": 5})) for name in "ab"]
    first, second = column(runs[0], "tokens")["a"], column(runs[1], "tokens")["b"]
    assert first == second
    assert len({tuple(tokens) for tokens in first}) == 4


def test_samples_share_one_prefill_and_its_full_blocks():
    run = simulate(request("r", 40, 3, n=3))
    assert run.steps["batch_tokens"].tolist() == [40, 3, 3]
    assert run.steps["used_blocks"].tolist() == [3, 5, 5]
    assert column(run, "first_token_ms") == {"r": [10, 10, 10]}


@pytest.mark.parametrize(
    ("sections", "counter"),
    [({"pool": {"num_blocks": 4}}, "fork_refused"), ({"scheduler": {"max_num_seqs": 2}}, "fork")],
)
def test_samples_that_do_not_fit_at_once_take_turns(sections, counter):
    asked = request("r", 40, 8, n=5)
    run = simulate(asked, **sections)
    assert run.summary["counters"][counter]
    assert run.summary["token_digest"] == simulate(asked).summary["token_digest"]


def test_the_sample_that_prefills_can_be_aborted():
    run = simulate(
        request("r", 64, 4, n=3),
        scheduler={"max_num_batched_tokens": 16},
        events=[{"at_ms": 15, "abort": "r_0"}],
    )
    assert column(run, "outcome") == {"r": ["aborted", "length", "length"]}
    assert run.steps["batch_tokens"].tolist() == [16, 16, 16, 16, 2, 2, 2]


@pytest.mark.parametrize("early_stopping", [True, False, "never"])
@pytest.mark.parametrize("length_penalty", [-1, 0, 2])
def test_beams_come_back_best_first(early_stopping, length_penalty):
    rules = {"early_stopping": early_stopping, "length_penalty": length_penalty}
    run = simulate(
        request("r", 5, 12, beam_width=3, n=3, **rules), model={"end_token": 0, "end_rate": 0.2}
    )
    rows = run.requests.sort_values("sample")
    assert rows["score"].is_monotonic_decreasing
    scaled = rows["cumulative_logprob"] / rows["output_tokens"].astype(float) ** length_penalty
    np.testing.assert_allclose(rows["score"], scaled)
    assert [tokens[-1] == 0 for tokens in rows["tokens"]] == (rows["outcome"] == "stop").tolist()


def test_one_beam_is_greedy():
    prompt = [4, 5, 6]
    run = simulate(
        request("beam", prompt=prompt, beam_width=1),
        request("greedy", prompt=prompt, sampling={"temperature": 0}),
    )
    assert column(run, "tokens")["beam"] == column(run, "tokens")["greedy"]


@pytest.mark.parametrize("prefix_cache", [True, False])
def test_a_preempted_group_resumes_with_the_same_beams(prefix_cache):
    requests = [request(name, 10, 14, beam_width=4, n=2) for name in "abc"]
    pool = {"num_blocks": 18, "block_size": 4, "prefix_cache": prefix_cache}
    tight = simulate(*requests, pool=pool, scheduler={"max_num_batched_tokens": 12})
    assert tight.summary["counters"]["beam_resumed"] and tight.summary["outcomes"]["length"] == 6
    assert tight.summary["token_digest"] == simulate(*requests).summary["token_digest"]


def test_beams_that_cannot_be_served_say_why():
    run = simulate(
        request("wide", beam_width=9),
        request("large", 60, 8, beam_width=4),
        request("stops", beam_width=2, stop=["x"]),
        request("few", max_tokens=1, beam_width=3, n=3, sampling={"allowed_tokens": [1, 2]}),
        pool={"num_blocks": 5},
        scheduler={"max_num_seqs": 8},
    )
    reasons = column(run, "reason")
    assert reasons["wide"] == "9 beams, but a step takes 8 sequences"
    assert reasons["large"] == "it outgrew the pool: it needs 7 blocks of 5"
    assert "beam search takes no stop" in reasons["stops"]
    assert reasons["few"] == ["", "", "the search found only 2 beams"]


def test_forks_give_one_digest_on_every_back_end(gpu_backend):
    if gpu_backend == "numba-cuda" and not gpu_backend.real:
        pytest.skip("too slow in Numba's simulator")
    requests = request("n", 6, 3, n=2), request("b", 6, 4, beam_width=2), request("c", 3, 5)
    sections = {"pool": {"num_blocks": 6, "block_size": 4}, "checks": "cheap"}
    run = simulate(*requests, backend=gpu_backend, **sections)
    assert run.summary["preemptions"]
    assert digests(run) == digests(simulate(*requests, **sections))


def candidates(*rows):
    scores, beams, tokens = zip(*rows, strict=True)
    return Candidates(np.float32(scores), np.int32(beams), np.int32(tokens))


def test_an_end_token_finishes_only_among_the_first_beams():
    search = BeamSearch(2, 9, {0}, 1.0, False)
    assert search.advance(candidates((-1, 0, 5), (-2, 0, 6), (-3, 0, 0), (-4, 0, 7))) == [0, 0]
    assert not search.finished
    assert search.advance(candidates((-2, 1, 0), (-3, 1, 8), (-4, 0, 0), (-5, 0, 9))) == [1, 0]
    assert [(beam.score, beam.tokens) for beam in search.finished] == [(-1, (6, 0))]
    assert search.beams == [(6, 8), (5, 9)]


@pytest.mark.parametrize(
    ("early_stopping", "running", "goes_on"),
    [(True, -2.5, False), (False, -2.5, True), (False, -7, False), ("never", -7, True)],
)
def test_when_a_search_with_enough_finished_beams_ends(early_stopping, running, goes_on):
    search = BeamSearch(2, 9, {0}, 1.0, early_stopping)
    search.advance(candidates((-1, 0, 5), (-3, 0, 0), (-4, 0, 6)))
    assert bool(search.advance(candidates((-2, 0, 0), (running, 0, 7)))) == goes_on


def test_the_blocks_of_a_beam_tree():
    search = BeamSearch(3, 9, (), 1.0, False)
    search.beams = [(1, 2, 3, 4, 5), (1, 2, 3, 9, 5), (1, 2, 8, 4, 5)]
    assert search.blocks(prompt_len=2, block_size=2) == 1 + 1 + 3 + 3
    assert (search.next_split(0), search.next_split(3), search.next_split(4)) == (2, 3, 5)
