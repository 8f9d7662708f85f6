"""Stops, edits, logprobs, drafts and windows inside multi-step spans, on every back end."""

import pytest

import testbed
from testbed.core.plan import NO_TOKEN, Sampling, WrongKvError
from testbed.core.step import (
    FINISHED_STOP,
    NULL_BLOCK,
    RUNNING,
    KVGroup,
    NewRequest,
    Speculation,
    StepPlan,
)
from testbed.models import load_model
from testbed.runners import HostTables, create_runner
from tests.support.rig import FILTERED, Rig, alone, ints, prompt_of

MODEL = load_model("synthetic", vocab_size=12)
WINDOWED = load_model("synthetic", vocab_size=900, kv_groups=(KVGroup(), KVGroup(5, block_size=2)))
SETTINGS = [
    {},
    {"sampling": {"repetition_penalty": 1.6, "frequency_penalty": 0.4, "logprobs": "raw"}},
    {"sampling": {"min_tokens": 9, "logit_bias": {5: 2.0}}, "stop_token_ids": [5]},
    {"sampling": {"allowed_tokens": [1, 2], "top_logprobs": 3}, "stop_sequences": [[1, 2, 2, 1]]},
    {"sampling": {"no_repeat_ngram_size": 2, "logprobs": "processed", "top_logprobs": 1}, "n": 2},
    {"sampling": {"filter_order": "joint", "top_k": 5, "top_p": 0.8}},
]
SCENARIO = {
    "model": {"vocab_size": 12},
    "pool": {"block_size": 2, "num_blocks": 44},
    "scheduler": {"max_num_batched_tokens": 24},
    "workload": {
        "requests": [
            {"prompt": [1, 2, 3, 4] * 2 + [i], "max_tokens": 20, "at_ms": 15 * i, **own}
            for i, own in enumerate(SETTINGS)
        ]
    },
}
SEEDED = {"speculative": {"draft_tokens": 3, "acceptance": [0.9, 0.6, 0.5]}}
NGRAM = {"speculative": {"draft_tokens": 2, "method": "ngram"}}
WINDOWS = {"model.kv_groups": ["full", {"window": 4}]}
IN_FLIGHT = {"scheduler.steps_in_flight": 2}


def logprobs_of(run):
    rows = run.requests.sort_values(["id", "sample"])
    return rows[["logprobs", "top_tokens", "top_logprobs"]].to_json(double_precision=15)


@pytest.mark.parametrize(
    "features",
    [
        {},
        SEEDED,
        NGRAM,
        WINDOWS,
        SEEDED | IN_FLIGHT,
        WINDOWS | IN_FLIGHT,
        NGRAM | WINDOWS | {"scheduler.graph_sizes": [4]},
    ],
    ids=lambda features: "+".join(features) or "alone",
)
def test_spans_equal_single_steps_on_the_cpu_and_tokens_equal_plain_decoding(
    fast_backend, features
):
    run = testbed.run(SCENARIO, fast_backend, features)
    stepped = testbed.run(SCENARIO, "cpu", features | {"scheduler.max_span": 1})
    groups = WINDOWS if WINDOWS.keys() <= features.keys() else {}
    plain = testbed.run(
        SCENARIO, "cpu", groups | {"pool.num_blocks": 999, "model.permute_logits": True}
    )
    assert run.summary["digest"] == stepped.summary["digest"]
    assert run.summary["token_digest"] == plain.summary["token_digest"]
    assert logprobs_of(run) == logprobs_of(plain)
    assert (
        run.summary["preemptions"]
        and run.summary["cached_tokens"]
        and run.summary["outcomes"]["stop"]
    )
    if "speculative" in features:
        assert run.summary["speculative"] == stepped.summary["speculative"]
        assert 0 < run.summary["speculative"]["accepted"] < run.summary["speculative"]["drafted"]


def test_a_stop_ends_the_span_and_no_later_step_writes(backend):
    prompt = prompt_of(3, vocab=12)
    tokens = alone(MODEL, prompt, 3, 0, repetition_penalty=2.0)
    settings = {"temperature": 1.3, "top_k": 20, "top_p": 0.9, "repetition_penalty": 2.0}
    rig = Rig(MODEL, backend, blocks=16, block_size=1)
    rig.admit(0, prompt, Sampling(**settings, stop_sequences=(tuple(tokens[1:]),), logprobs="raw"))
    rig.admit(1, prompt_of(1, vocab=12))
    output = rig.run([0, 1], steps=6)
    assert (output.steps, output.finish.tolist()) == (3, [FINISHED_STOP, RUNNING])
    assert [rig.output(0), rig.output(1)] == [tokens, alone(MODEL, prompt_of(1, vocab=12), 3, 1)]
    assert not rig.runner.read_blocks(rig.pool.snapshot().free_order).any()


def test_rejected_drafts_leave_kv_of_their_own(backend):
    rig = Rig(MODEL, backend, block_size=1, speculation=Speculation(3, (1.0, 0.0, 1.0)))
    rig.admit(0, prompt := prompt_of(2, vocab=12))
    plan = rig.plan([0], drafts=ints(3))
    plan.counts += 3
    rig.pool.extend(plan.slots, plan.counts)
    tokens = alone(MODEL, prompt, 4, 0)
    assert rig.runner.execute(plan).tokens[:, 0].tolist() == [*tokens[:2], NO_TOKEN, NO_TOKEN]
    found = rig.runner.read_blocks(rig.pool.table(0))[:, 0]
    assert (found == MODEL.kv([*prompt, *tokens[:3]])).tolist() == [True] * 3 + [False] * 2
    assert found.all()


def test_a_step_in_flight_goes_on_from_a_stop_as_from_any_token(backend):
    prompt = prompt_of(2, vocab=12)
    tokens = alone(MODEL, prompt, 3, 0)
    assert tokens[0] not in tokens[1:]
    rig = Rig(MODEL, backend, speculation=Speculation(1, (1.0,)))
    rig.admit(0, prompt, Sampling(1.3, 20, 0.9, end_tokens=(tokens[0],)))
    assert rig.run([0]).finish[0] == FINISHED_STOP
    plan = rig.plan([0], drafts=ints(1))
    plan.counts += 1
    rig.pool.extend(plan.slots, plan.counts)
    assert rig.runner.execute(plan).tokens[:, 0].tolist() == tokens[1:]


def test_acceptance_is_the_chance_of_a_draft_given_those_before_it():
    stream = {"rate": 100, "count": 40, "prompt_len": 8, "max_tokens": 400}
    scenario = {"model": {"kind": "lengths"}, "workload": {"streams": [stream]}, **SEEDED}
    found = testbed.run(scenario).summary["speculative"]
    expected = (0.9 + 0.9 * 0.6 + 0.9 * 0.6 * 0.5) / 3
    assert found["accepted"] / found["drafted"] == pytest.approx(expected, abs=0.015)


def step_through(backend, window_table, max_len=99):
    """Nine tokens in two steps, through another engine's tables. The last reads 4 to 8."""
    tables, prompt = HostTables(9, 4, groups=2, slots=2), prompt_of(9)
    runner = create_runner(WINDOWED, 2, 9, 4, backend)
    tables.set(1, 0, [8, 0, 3])
    tables.set(1, 1, [1, 2, 4, 5])
    runner.execute(
        StepPlan(
            ints(1),
            ints(0),
            ints(8),
            tables,
            new=[NewRequest(1, prompt, 9, max_len, 0, FILTERED, 7)],
        )
    )
    tables.set(1, 1, window_table)
    return runner.execute(StepPlan(ints(1), ints(8), ints(1), tables)).tokens[0].tolist()


def test_a_window_is_read_to_its_very_edge_and_no_further(backend):
    right, early = [NULL_BLOCK] * 2 + [4, 5, 6], [NULL_BLOCK] * 3 + [5, 6]
    assert step_through(backend, right, max_len=10) == alone(WINDOWED, prompt_of(9), 1, 7)
    assert step_through(backend, early) != alone(WINDOWED, prompt_of(9), 1, 7)
    with pytest.raises(WrongKvError, match="position 4"):
        step_through(backend, early, max_len=10)


def test_a_window_frees_blocks_so_that_a_prompt_longer_than_the_pool_runs():
    request = {"prompt_len": 400, "max_tokens": 300}
    scenario = {
        "model": {"kv_groups": [{"window": 16}]},
        "pool": {"num_blocks": 14, "block_size": 4},
        "scheduler": {"max_num_batched_tokens": 32},
        "workload": {"requests": [request]},
    }
    run = testbed.run(scenario, "cpu")
    assert run.summary["output_tokens"] == 300
    assert set(run.steps["used_blocks"][20:]) == {4, 5}


def test_one_request_with_a_huge_max_tokens_takes_only_the_memory_that_it_uses():
    rig = Rig(MODEL, slots=256)
    rig.admit(0, prompt_of(5, vocab=12), Sampling(end_tokens=(3,)), room=2**24)
    assert rig.run([0], steps=200).finish[0] == FINISHED_STOP
    assert rig.runner.states.history.data.nbytes < 2**16


@pytest.mark.parametrize("source", ["tier", "prefill"])
def test_a_load_brings_only_the_last_window_and_changes_no_token(fast_backend, source):
    first, other = {"prompt": [1, 2, 3] * 7, "max_tokens": 2}, {"prompt_len": 30, "max_tokens": 1}
    scenario = {
        "model": {"kv_groups": ["full", {"window": 4}]},
        "pool": {"block_size": 2, "num_blocks": 30},
        "workload": {"requests": [first, other | {"at_ms": 100}, first | {"at_ms": 200}]},
        "checks": "full",
    }
    tier = {"pool.tiers": [{"name": "host", "num_blocks": 99}]}
    run = testbed.run(scenario, fast_backend, tier if source == "tier" else {"replicas.prefill": 1})
    assert run.summary["token_digest"] == testbed.run(scenario, "cpu").summary["token_digest"]
    if source == "tier":
        assert run.summary["cached_tokens_by_tier"] == {"device": 0, "host": 20}
        assert run.transfers.query("direction == 'load'")["blocks"].tolist() == [10 + 2]
    else:
        assert run.requests["transferred_tokens"].max() == 21


def test_many_top_logprobs_shorten_a_span_to_bound_its_memory():
    rig = Rig(MODEL, blocks=2000)
    for slot in range(8):
        rig.admit(slot, prompt_of(2, vocab=12), Sampling(top_logprobs=1024))
    output = rig.run(range(8), steps=900)
    assert output.steps == 512 and output.logprobs.top_tokens.nbytes == 2**24
