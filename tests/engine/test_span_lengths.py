"""Spans are a shortcut: no result may depend on how long they are."""

import pandas as pd
import pytest

import testbed
from testbed.sim.clock import ARRIVAL, NEVER, STEP_END, STEP_START, Clock
from testbed.sim.engine import Engine
from tests.support.runs import digests, request, simulate

BUSY = {
    "pool": {"num_blocks": 90, "block_size": 4},
    "scheduler": {"max_num_seqs": 6, "max_num_batched_tokens": 48},
    "delays": {"submit_ms": 1, "abort_ms": 9},
    "workload": {
        "streams": [
            {
                "rate": 9,
                "count": 60,
                "prompt_len": {"min": 4, "max": 100},
                "max_tokens": {"min": 1, "max": 90},
                "prefix": {"length": 24, "groups": 2},
                "aborts": {"share": 0.2, "within_ms": 400},
                "mix": [{"weight": 6}, {"n": 3}, {"timeout_ms": 300, "retries": 1}],
            }
        ]
    },
}
NGRAM = {"speculative": {"draft_tokens": 3, "method": "ngram"}}


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"model.kind": "lengths", "pool.eviction": "lfu", "scheduler.policy": "sjf"},
        {"replicas": {"count": 3, "router": "prefix_aware"}},
        {"replicas": {"count": 2, "prefill": 1, "transfer": {"latency_ms": 7}}},
        NGRAM | {"model.vocab_size": 30},
        NGRAM | {"model.vocab_size": 90, "pool.block_size": 16, "pool.num_blocks": 30},
    ],
    ids=["one", "policies", "replicas", "handoff", "ngrams", "missing ngrams"],
)
def test_every_span_length_gives_the_same_run(changes):
    spans = [{}, {"scheduler.max_span": 3}, {"scheduler.max_span": 1}, {"dispatch.workers": 1}]
    first, *others = (testbed.run(BUSY, "cpu", changes | span) for span in spans)
    for run in others:
        assert digests(run) == digests(first)
        assert run.summary.get("speculative") == first.summary.get("speculative")
        pd.testing.assert_frame_equal(run.requests.astype(str), first.requests.astype(str))


def test_a_blocked_request_is_admitted_as_soon_as_a_twin_fills_the_block_it_lacks():
    greedy = {"sampling": {"temperature": 0}, "pool": {"num_blocks": 3}, "checks": "cheap"}
    first = request("a", max_tokens=13, prompt=list(range(20)))
    answer = simulate(first, **greedy).requests["tokens"][0].tolist()
    twin = request("b", max_tokens=1, prompt=first["prompt"] + answer)
    longer = first | {"max_tokens": 25}
    runs = [simulate(longer, twin, scheduler={"max_span": n}, **greedy) for n in (1, None)]
    assert runs[0].requests.set_index("id")["finish_ms"]["b"] == 130
    assert digests(runs[0]) == digests(runs[1])


@pytest.mark.parametrize("in_flight", [1, 2])
@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"stop_token_ids": [3], "sampling": {"min_tokens": 500, "repetition_penalty": 1.2}},
        {"stop_sequences": [[1, 2, 3, 4]], "sampling": {"top_logprobs": 2}, "detokenize": True},
    ],
)
def test_python_pays_for_events_and_not_for_steps(monkeypatch, keys, in_flight):
    turns, launch = [], Engine._launch
    monkeypatch.setattr(Engine, "_launch", lambda *a: turns.append(launch(*a)))
    requests = [request(f"r{i}", 30, 500, at_ms=700 * i, **keys) for i in range(6)]
    run = simulate(
        *requests,
        checks="cheap",
        pool={"num_blocks": 999},
        scheduler={"steps_in_flight": in_flight},
        streaming={"save_chunks": "detokenize" in keys},
    )
    assert run.summary["steps"] > 800
    assert len(turns) <= 3 * in_flight * len(requests)


def test_ngram_drafts_run_in_spans_while_they_are_rejected(monkeypatch):
    turns, launch = [], Engine._launch
    monkeypatch.setattr(Engine, "_launch", lambda *a: turns.append(launch(*a)))
    run = simulate(request("a", 300, 500), checks="cheap", pool={"num_blocks": 99}, **NGRAM)
    assert 0 < run.summary["speculative"]["drafted"] < 3 * (run.summary["steps"] - 1)
    assert len(turns) < run.summary["steps"] / 10


def test_the_order_within_an_instant():
    clock, seen = Clock(), []
    clock.wake(5, STEP_START, 0, lambda _: seen.append("start"), False)
    clock.at(5, seen.append, "first event")
    clock.at(5, seen.append, "second event")
    clock.at(5, seen.append, "arrival", ARRIVAL)
    clock.wake(5, STEP_END, 1, lambda _: seen.append("end"), False)
    clock.run()
    assert seen == ["end", "arrival", "first event", "second event", "start"]


@pytest.mark.parametrize(("is_event", "horizon"), [(False, NEVER), (True, 5)])
def test_only_a_wake_up_that_affects_others_cuts_their_spans_short(is_event, horizon):
    clock = Clock()
    clock.wake(5, STEP_END, 1, print, is_event)
    assert clock.horizon() == horizon
