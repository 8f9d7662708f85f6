"""Ids, cancellation, timeouts, retries and shutdown, with the cases that broke other servers."""

import pickle

import pytest

from testbed.core.errors import InputError
from testbed.scenario.read import bundled_scenarios, read_scenario
from testbed.serving.front_end import FrontEnd
from tests.support.runs import column, request, simulate

DELAYS = {"tokenize_ms": 4, "submit_ms": 4, "abort_ms": 13, "output_ms": 1}


def abort(at_ms, name):
    return {"at_ms": at_ms, "abort": name}


def test_the_callers_id_ends_every_sample():
    run = simulate(request("a", 48, 40, n=3), events=[abort(35, "a")])
    assert column(run, "outcome") == {"a": ["aborted"] * 3}
    assert column(run, "output_tokens") == {"a": [3] * 3}
    assert run.summary["steps"] == 4


def test_a_child_id_ends_one_sample_and_is_then_free():
    run = simulate(request("a", n=3), request("a_1", at_ms=40), events=[abort(35, "a_1")])
    assert column(run, "outcome") == {"a": ["length", "aborted", "length"], "a_1": "length"}


@pytest.mark.parametrize(("first", "second"), [("r_1", "r"), ("r", "r_1")])
def test_child_ids_collide_like_any_other(first, second):
    samples = {"r": 2, "r_1": 1}
    run = simulate(request(first, n=samples[first]), request(second, n=samples[second], at_ms=5))
    rows = run.requests
    assert set(rows[rows["id"] == first]["outcome"]) == {"length"}
    assert rows[rows["id"] == second]["outcome"].tolist() == ["rejected"] * samples[second]


def test_an_abort_matches_no_prefix():
    run = simulate(request("r_1"), request("r_10"), events=[abort(15, "r_1"), abort(15, "r")])
    assert column(run, "outcome") == {"r_1": "aborted", "r_10": "length"}


def test_a_batch_with_a_repeated_id_leaves_nothing_behind():
    run = simulate(*(request(name, batch="x") for name in "aba"), request("b", at_ms=1))
    assert column(run, "outcome") == {"a": ["rejected"] * 2, "b": ["rejected", "length"]}


@pytest.mark.parametrize("delays", [{}, DELAYS])
@pytest.mark.parametrize("again_ms", [20, 21])
def test_an_id_is_free_as_soon_as_it_is_aborted(delays, again_ms):
    run = simulate(
        request("hog"),
        request("x"),
        request("x", at_ms=again_ms),
        scheduler={"max_num_seqs": 1},
        delays=delays,
        events=[abort(20, "x")],
    )
    assert column(run, "outcome")["x"] == ["aborted", "length"]


def test_an_abort_at_the_instant_of_arrival_finds_the_request():
    run = simulate(request("x", at_ms=5), events=[abort(5, "x")])
    assert (column(run, "outcome"), run.summary["steps"]) == ({"x": "aborted"}, 0)


@pytest.mark.parametrize(
    ("keys", "sections"),
    [
        ({"abort_after_ms": 55}, {}),
        ({"timeout_ms": 55}, {}),
        ({}, {"delays": {"disconnect_ms": 40}, "events": [{"at_ms": 15, "disconnect": "x"}]}),
    ],
)
def test_nothing_late_touches_the_next_life_of_an_id(keys, sections):
    run = simulate(request("x", max_tokens=2, **keys), request("x", at_ms=30), **sections)
    assert column(run, "outcome") == {"x": ["length", "length"]}
    assert run.summary["counters"] == {"abort_after_id_reuse": 1}


@pytest.mark.parametrize("kind", [{}, {"n": 2}, {"beam_width": 2}], ids=str)
@pytest.mark.parametrize("replicas", [{}, {"prefill": 1, "transfer": {"latency_ms": 12}}], ids=str)
def test_a_cancel_can_come_at_any_moment(kind, replicas):
    cancels = [{"abort_after_ms" if ms % 2 else "timeout_ms": ms} for ms in range(0, 90, 3)]
    requests = [request(f"r{i}", 20, 5, at_ms=999 * i, **kind, **c) for i, c in enumerate(cancels)]
    sections = {"delays": DELAYS, "replicas": replicas, "scheduler": {"max_num_batched_tokens": 16}}
    runs = [simulate(*requests, checks=checks, **sections) for checks in ("full", "cheap")]
    assert set(runs[0].requests["outcome"]) == {"aborted", "timeout", "length"}
    assert runs[0].summary["digest"] == runs[1].summary["digest"]


def test_timeouts_are_reported_and_take_no_tokens_from_nowhere():
    requests = [request(f"r{i}", 16, 80, timeout_ms=1000) for i in range(10)]
    summary = simulate(*requests, scheduler={"max_num_seqs": 1}).summary
    assert (summary["outcomes"]["length"], summary["outcomes"]["timeout"]) == (1, 9)
    assert (summary["output_tokens"], summary["simulated_s"]) == (100, 1)


def test_a_timer_that_outlives_its_request_adds_no_time():
    assert simulate(request("a", 16, 2, timeout_ms=9000)).summary["simulated_s"] == 0.02


def test_a_retry_cancels_the_attempt_before_it():
    run = simulate(request("a", 40, 50, timeout_ms=45, retries=2))
    assert column(run, "outcome") == {"a": "timeout"}
    assert (column(run, "attempts"), column(run, "finish_ms")) == ({"a": 3}, {"a": 135})
    assert run.steps["running"].max() == 1


def test_an_error_in_teardown_is_recorded_and_skips_nothing():
    run = simulate(
        request("a", n=2),
        request("a", at_ms=50),
        events=[{"at_ms": 5, "raise_in_teardown": "a_0"}, abort(25, "a")],
    )
    assert column(run, "outcome") == {"a": ["aborted", "aborted", "length"]}
    assert run.summary["teardown_errors"] == ["a: RuntimeError('injected by the scenario')"]


@pytest.mark.parametrize("error", [OSError, InputError])
def test_teardown_does_not_swallow_a_full_disk(monkeypatch, error):
    def fail(*_):
        raise error("no space left")

    monkeypatch.setattr(FrontEnd, "forget", fail)
    with pytest.raises(error, match="no space left"):
        simulate(request("a"))


@pytest.mark.parametrize(("how", "fate"), [("drain", "length"), ("cancel", "aborted")])
def test_shutdown(how, fate):
    run = simulate(
        request("running"),
        request("waiting"),
        request("tokenizing", at_ms=24),
        request("late", at_ms=26),
        scheduler={"max_num_seqs": 1},
        delays=DELAYS,
        events=[{"at_ms": 25, "shutdown": how}],
    )
    open_ones = dict.fromkeys(["running", "waiting", "tokenizing"], fate)
    assert column(run, "outcome") == {**open_ones, "late": "rejected"}


def test_delays_add_up():
    run = simulate(request("a", 20, 2), delays=DELAYS | {"tokenize_ms_per_token": 0.1})
    assert (column(run, "first_token_ms"), column(run, "finish_ms")) == ({"a": 21}, {"a": 31})


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        ({"dispatch": {"workers": 1_073_741_824}}, "256"),
        ({"replicas": {"count": 99}, "pool": {"num_blocks": 10**6}}, "99,000,000 blocks in all"),
        ({"events": [{"at_ms": 1}]}, "exactly one of abort"),
        ({"events": [{"at_ms": 1, "abort": "a", "shutdown": "drain"}]}, "exactly one of abort"),
        ({"events": [{"at_ms": 1, "kill_replica": 1}]}, "the last is 0"),
        ({"thinking": {"end_tokens": [256]}}, "vocabulary"),
    ],
)
def test_bad_settings_are_refused(sections, message):
    with pytest.raises(InputError, match=message):
        simulate(request("a", max_thinking_tokens=1), **sections)


def test_configurations_survive_pickling():
    for name in bundled_scenarios():
        scenario = read_scenario(name)
        assert pickle.loads(pickle.dumps(scenario)) == scenario
