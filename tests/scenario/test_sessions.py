"""Closed loops and sessions, generated and from traces. Steps take 10 ms."""

import json

import numpy as np
import pandas as pd
import pytest

import testbed
from testbed.core.errors import InputError
from testbed.scenario.prompts import RandomPrompt, text_key
from tests.support.runs import column, digests, request, simulate

SHORT = {"prompt_len": 20, "max_tokens": {"min": 1, "max": 9}}
TURNS = [
    {"session_id": "a", "timestamp": 0, "input_length": 600, "output_length": 20},
    {"session_id": "b", "timestamp": 5, "input_length": 30, "output_length": 2},
    {"session_id": "a", "timestamp": 100, "input_length": 50, "output_length": 3},
]


def stream(sections=None, **keys):
    return simulate(workload={"streams": [keys]}, **sections or {})


@pytest.fixture
def replay(tmp_path):
    def replay(rows, **keys):
        (tmp_path / "trace").write_text("\n".join(map(json.dumps, rows)))
        trace = {"path": tmp_path / "trace", **keys}
        return simulate(workload={"trace": trace}, pool={"num_blocks": 200})

    return replay


def open_at_each_arrival(rows):
    return [((rows.arrival_ms <= at) & (rows.finish_ms > at)).sum() for at in rows.arrival_ms]


@pytest.mark.parametrize(
    "sections",
    [
        {},
        {"replicas": {"count": 3, "router": "least_loaded"}, "cost": {"kind": "roofline"}},
        {"replicas": {"count": 2, "prefill": 1}},
        {"delays": {"output_ms": 3, "submit_ms": 1}},
    ],
)
def test_a_closed_loop_keeps_its_concurrency(sections):
    rows = stream(sections, concurrency=4, count=30, start_ms=7, **SHORT).requests
    assert (len(rows), rows.arrival_ms.min()) == (30, 7)
    assert open_at_each_arrival(rows)[:26] == [4] * 26


def test_a_closed_loop_sends_the_requests_of_an_open_one():
    closed, paced = (stream(count=20, **SHORT, **x) for x in ({"concurrency": 3}, {"rate": 9}))
    assert digests(closed)[1] == digests(paced)[1]


def test_a_closed_loop_waits_for_every_sample_and_goes_on_after_failures():
    mix = [{"n": 3}, {"abort_after_ms": 15}, {"timeout_ms": 5}, {"embedding": True, "n": 2}]
    rows = stream(concurrency=1, count=20, mix=mix, **SHORT).requests
    calls = rows.groupby(rows.id.str[3:].astype(int)).agg({"arrival_ms": "min", "finish_ms": "max"})
    assert set(rows.outcome) == {"length", "aborted", "timeout", "rejected"}
    assert list(calls.arrival_ms[1:]) == list(calls.finish_ms[:-1])


def test_a_duration_ends_a_closed_loop_even_if_all_is_rejected_at_once():
    keys = {"concurrency": 2, "duration_ms": 100, "max_tokens": 3}
    assert list(stream(prompt_len=8, **keys).requests.arrival_ms) == [0, 0, 30, 30, 60, 60, 90, 90]
    assert stream({"checks": "cheap"}, prompt_len=9000, **keys).summary["completed_share"] == 0


def test_a_turn_follows_the_real_output_of_the_one_before():
    keys = {"prompt_len": 20, "max_tokens": 13, "sampling": {"seed": 1}}
    run = stream(rate=2, count=2, turns=3, think_ms=250, tenant="a", **keys)
    rows = run.requests[run.requests.session == "s0-0"]
    assert (len(run.requests), set(run.requests.tenant)) == (6, {"a"})
    assert (list(rows.turn), list(rows.prompt_tokens)) == ([0, 1, 2], [20, 53, 86])
    assert list(rows.cached_tokens) == [0, 32, 64]
    assert list(rows.arrival_ms[1:]) == list(rows.finish_ms[:-1] + 250)
    first, second = (RandomPrompt(256, text_key(name)).tokens(20) for name in rows.id[:2])
    prompt = np.concatenate([first, rows.tokens.iloc[0], second]).tolist()
    alone = simulate(request("x", max_tokens=13, prompt=prompt, sampling={"seed": 1}))
    assert column(alone, "tokens")["x"] == list(rows.tokens.iloc[1])


def test_concurrency_counts_sessions():
    rows = stream(concurrency=2, count=6, turns=2, think_ms=50, **SHORT).requests
    sessions = rows.groupby("session").agg({"arrival_ms": "min", "finish_ms": "max"})
    assert open_at_each_arrival(sessions)[:4] == [2] * 4


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({}, "needs rate or concurrency"),
        ({"rate": 1, "concurrency": 1}, "not both"),
        ({"concurrency": 1, "burst": 2}, "need `rate`"),
        ({"rate": 1, "think_ms": 5}, "needs `turns`"),
        ({"rate": 1, "turns": 10_000, "count": 10**6}, "limit"),
    ],
)
def test_keys_that_contradict_each_other_are_refused(keys, message):
    with pytest.raises(InputError, match=message):
        stream(**{"count": 1} | SHORT | keys)


def test_rows_that_count_only_their_new_tokens(replay):
    whole, new = replay(TURNS), replay(TURNS, turn_input="new")
    assert [list(run.requests.prompt_tokens) for run in (whole, new)] == [
        [600, 30, 50],
        [600, 30, 670],
    ]
    assert ["turn_input" in str(run.summary["notes"]) for run in (whole, new)] == [True, False]
    assert list(new.requests.arrival_ms) == [0, 5, 100]
    assert list(zip(new.requests.session, new.requests.turn, strict=True)) == [
        ("a", 0),
        ("b", 0),
        ("a", 1),
    ]


@pytest.mark.parametrize(
    ("last", "keys", "arrival_ms", "cached"),
    [
        ({}, {}, 100, 592),  # the first turn's output is not there yet
        ({"timestamp": 900}, {}, 900, 608),
        ({}, {"sessions": "wait"}, 200, 608),
        ({"delay": 40}, {"sessions": "wait"}, 240, 608),
        ({"timestamp": 900}, {"sessions": "wait"}, 900, 608),
        ({"timestamp": None, "delay": 40}, {}, 240, 608),
        ({"timestamp": 900}, {"concurrency": 2, "think_ms": 7}, 207, 608),
    ],
)
def test_when_a_traces_turn_arrives(replay, last, keys, arrival_ms, cached):
    rows = replay([*TURNS[:2], TURNS[2] | last], turn_input="new", **keys).requests
    assert (rows.arrival_ms.iloc[-1], rows.cached_tokens.iloc[-1]) == (arrival_ms, cached)


def test_turns_without_a_time_follow_their_first_even_if_sessions_run_newest_first(replay):
    rows = [
        {"session_id": name, "input_length": length, "output_length": 1, "hash_ids": []} | when
        for name, start in [("late", 900.0), ("early", 0.0)]
        for length, when in [(40, {"timestamp": start, "group_id": 3}), (7, {"delay": 12.5})]
    ]
    found = replay(rows, turn_input="new").requests
    assert list(found.prompt_tokens) == [40, 48, 40, 48]
    assert list(found.arrival_ms) == [0, 22.5, 900, 922.5]


def test_bailians_turns_wait_for_their_parents_and_may_branch(replay):
    rows = [
        {"chat_id": chat, "parent_chat_id": parent, "timestamp": chat / 1000}
        | {"input_length": 20, "output_length": 5}
        for chat, parent in [(1, -1), (2, 1), (3, 1), (4, 3), (5, 99)]
    ]
    found = replay(rows, sessions="wait").requests.set_index("id").sort_index()
    assert (list(found.session), list(found.turn)) == (list("11115"), [0, 1, 1, 2, 0])
    assert list(found.arrival_ms) == [0, 50, 50, 100, 4]


def test_a_file_without_times_needs_a_pace(replay):
    rows = [{"num_prefill_tokens": 10 + row, "num_decode_tokens": 2} for row in range(40)]
    with pytest.raises(InputError, match="`rate` or `concurrency`"):
        replay(rows)
    closed, paced = replay(rows, concurrency=2).requests, replay(rows, rate=10).requests
    assert open_at_each_arrival(closed) == [2] * 40
    assert list(paced.prompt_tokens) == list(range(10, 50))
    assert 2000 < paced.arrival_ms.max() < 6000


def talk(*texts):
    speakers = ["human", "gpt"] * len(texts)
    return {
        "conversations": [{"from": a, "value": b} for a, b in zip(speakers, texts, strict=False)]
    }


def test_conversations_become_sessions(replay):
    talks = [talk("Hello there", "Hi", "Again", "Yes", "Unanswered"), talk("", "Nobody asked")]
    run = replay(talks, concurrency=1, think_ms=5)
    rows, report = run.requests, run.summary["trace"]
    assert (list(rows.prompt_tokens), list(rows.output_tokens)) == ([11, 18], [2, 3])
    assert (list(rows.arrival_ms), list(rows.turn)) == ([0, 25], [0, 1])
    assert (report["rows"], report["skipped_no_output"], report["skipped_no_prompt"]) == (4, 1, 1)
    assert "tokenizer" in str(run.summary["notes"])
    with pytest.raises(InputError, match="speaker 'narrator'"):
        replay([{"messages": [{"role": "narrator", "content": "x"}]}], rate=1)


def test_a_message_may_be_a_list_of_text_parts(replay):
    parts = [{"type": "text", "text": "Hello"}, {"type": "text", "text": "there"}]
    messages = [{"role": "user", "content": parts}, {"role": "assistant", "content": "Hi"}]
    assert list(replay([{"messages": messages}], rate=1).requests.prompt_tokens) == [11]
    parts.append({"type": "image_url"})
    with pytest.raises(InputError, match="without text"):
        replay([{"messages": messages}], rate=1)


@pytest.mark.parametrize("total", ["Total,105,680,25", "Grand total:,,680,25", ",Sum,680,25"])
def test_a_spreadsheets_total_is_no_request(tmp_path, total):
    (path := tmp_path / "trace.csv").write_text(pd.DataFrame(TURNS).to_csv(index=False) + total)
    run = simulate(workload={"trace": str(path)}, pool={"num_blocks": 200})
    assert list(run.requests.prompt_tokens) == [600, 30, 50]
    assert run.summary["trace"]["ignored_lines"] == 1


def test_conversations_go_through_a_tokenizer(replay, tmp_path):
    pytest.importorskip("transformers")
    tokenizers = pytest.importorskip("tokenizers")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, "a": 1, "b": 900}, "?"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    words.save(name := str(tmp_path / "tokenizer.json"))
    talks = [talk("a b " * 9, "b b"), talk("a b " * 10, "a")]
    rows = replay(talks, concurrency=1, tokenizer=name).requests
    assert (list(rows.prompt_tokens), list(rows.cached_tokens)) == ([18, 20], [0, 16])
    with pytest.raises(InputError, match="cannot load the tokenizer"):
        replay(talks, rate=1, tokenizer=str(tmp_path / "trace"))


BENCH = {
    "request_throughput": 2.0,
    "max_concurrency": 2,
    "start_times": [8123.5, 8123.75, 8123.625],
    "input_lens": [20, 30, 40],
    "output_lens": [3, 2, 0],
    "ttfts": [0.01, 0.01, 0.0],
    "itls": [[0.01, 0.01], [0.01], []],
    "errors": ["", "", "Bad Request"],
}


@pytest.mark.parametrize("indent", [None, 2])
def test_vllms_benchmark_result_is_a_trace_and_a_measurement(tmp_path, indent):
    (path := tmp_path / "bench.json").write_text(json.dumps(BENCH, indent=indent))
    run = simulate(workload={"trace": str(path)})
    assert (list(run.requests.arrival_ms), list(run.requests.prompt_tokens)) == ([0, 250], [20, 30])
    assert "`concurrency: 2`" in str(run.summary["notes"])
    assert list(run.compare(path).error_percent) == pytest.approx([0] * 13, abs=1e-6)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([{"request_throughput": 2.0}], "--save-detailed"),
        ([BENCH, BENCH], ":2: a second result"),
        ([BENCH | {"ttfts": []}], "differ in length"),
    ],
)
def test_a_benchmark_result_that_cannot_be_replayed_says_why(replay, rows, message):
    with pytest.raises(InputError, match=message):
        replay(rows)


def test_a_saved_run_with_sessions_replays(tmp_path):
    trace = {"path": pd.DataFrame(TURNS), "sessions": "wait", "turn_input": "new"}
    run = testbed.run({"workload": {"trace": trace}}, "cpu", out=tmp_path / "run")
    assert digests(testbed.run(run.path, "cpu")) == digests(run)


def test_a_delay_that_is_missing_or_not_applied_gets_a_note(replay):
    missing, unused = ([*TURNS[:2], TURNS[2] | x] for x in ({"timestamp": None}, {"delay": "slow"}))
    assert "without a time or a delay" in str(replay(missing).summary["notes"])
    assert "`sessions: wait`" in str(replay(unused).summary["notes"])


def test_an_explicit_request_cannot_take_the_id_of_one_that_waits():
    workload = {"streams": [{"concurrency": 1, "count": 9, **SHORT}], "requests": [request("s0-5")]}
    with pytest.raises(InputError, match="cannot share an id"):
        simulate(workload=workload)
