"""Batching, chunking, caching and preemption, with the cases that broke other schedulers."""

import gc
import weakref

import pytest

from testbed.build import PARTS
from testbed.core.errors import InputError, InvariantError
from tests.support.runs import column, request, simulate


def test_a_prompt_that_never_fits_is_rejected_and_blocks_nobody():
    run = simulate(request("big", 100, 1), request("small", 16, 1), pool={"num_blocks": 4})
    assert column(run, "outcome") == {"big": "rejected", "small": "length"}
    assert column(run, "reason")["big"] == "the prompt needs 7 blocks of 4"


def test_a_prompt_that_fills_the_pool_exactly_yields_one_token():
    run = simulate(request("a", 64, 1), pool={"num_blocks": 4})
    assert column(run, "outcome") == {"a": "length"}


def test_a_sequence_that_outgrows_the_pool_ends_as_an_error():
    run = simulate(request("a", 48, 40), request("b", 16, 2, at_ms=50), pool={"num_blocks": 4})
    assert column(run, "outcome") == {"a": "error", "b": "length"}
    assert column(run, "output_tokens")["a"] == 17
    assert "outgrew" in column(run, "reason")["a"]


@pytest.mark.parametrize("prefix_cache", [True, False])
def test_recomputed_tokens_count_once_and_do_not_change(prefix_cache):
    requests = request("a", 16, 40), request("b", 16, 40)
    tight = simulate(*requests, pool={"num_blocks": 5, "prefix_cache": prefix_cache}).summary
    roomy = simulate(*requests).summary
    assert (tight["preemptions"], roomy["preemptions"]) == (1, 0)
    assert (tight["prompt_tokens"], tight["cached_tokens"], tight["output_tokens"]) == (32, 0, 80)
    assert tight["token_digest"] == roomy["token_digest"]
    assert tight["digest"] != roomy["digest"]


def test_a_request_waits_until_its_whole_prompt_fits():
    run = simulate(
        request("a", 64, 32),
        request("b", 96, 1),
        pool={"num_blocks": 8},
        scheduler={"max_num_batched_tokens": 32},
    )
    assert run.summary["preemptions"] == 0
    assert column(run, "first_token_ms") == {"a": 20, "b": 360}


def test_decodes_go_first_and_a_prefill_takes_what_is_left():
    run = simulate(
        request("a", 8, 6), request("b", 40, 1, at_ms=5), scheduler={"max_num_batched_tokens": 16}
    )
    assert run.steps["batch_tokens"].tolist() == [8, 16, 16, 11, 1, 1]
    assert run.steps["used_blocks"].tolist() == [1, 2, 3, 4, 1, 1]
    assert column(run, "first_token_ms") == {"a": 10, "b": 40}


def test_the_last_admitted_is_preempted_and_queued_first():
    run = simulate(
        request("a", 16, 20),
        request("b", 16, 20),
        request("c", 16, 1),
        pool={"num_blocks": 4},
        scheduler={"max_num_seqs": 2},
    )
    assert column(run, "preemptions") == {"a": 0, "b": 1, "c": 0}
    # A block is free from the preemption on, but c may not pass b.
    assert column(run, "first_token_ms")["c"] == column(run, "finish_ms")["a"] + 10


def test_blocks_hit_from_the_step_that_schedules_them():
    prompt = list(range(48))
    run = simulate(request("a", prompt=prompt), request("b", prompt=prompt))
    assert column(run, "cached_tokens") == {"a": 0, "b": 32}
    assert column(run, "first_token_ms") == {"a": 10, "b": 10}


def test_generated_blocks_are_cached_but_not_the_last_token():
    first = request("a", max_tokens=32, prompt=list(range(16)))
    answer = column(simulate(first), "tokens")["a"]
    turn = request("b", prompt=[*first["prompt"], *answer, 1], at_ms=1000)
    assert column(simulate(first, turn), "cached_tokens")["b"] == 32


def test_a_block_that_was_reused_misses():
    p, q = list(range(32)), list(range(100, 132))
    prompts = enumerate([p, p, q, p])
    requests = [request(f"r{i}", max_tokens=1, prompt=x, at_ms=100 * i) for i, x in prompts]
    run = simulate(*requests, pool={"num_blocks": 2})
    assert list(column(run, "cached_tokens").values()) == [0, 16, 0, 0]


def test_one_prompt_under_two_salts_misses():
    prompt = list(range(40))
    salts = enumerate("xyx")
    run = simulate(*(request(f"r{i}", prompt=prompt, cache_salt=salt) for i, salt in salts))
    assert list(column(run, "cached_tokens").values()) == [0, 0, 32]


@pytest.mark.parametrize(
    ("policy", "order"), [("fcfs", "abc"), ("priority", "cab"), ("sjf", "bca")]
)
def test_queue_policies(policy, order):
    run = simulate(
        request("a", 16, 9, priority=1),
        request("b", 16, 2, priority=1),
        request("c", 16, 5, priority=0),
        scheduler={"max_num_seqs": 1, "policy": policy},
    )
    assert "".join(run.requests.sort_values("finish_ms")["id"]) == order


def test_a_victim_that_is_already_in_the_batch_gives_its_tokens_back():
    run = simulate(
        request("lazy", 20, 30, priority=9),
        request("keen", 30, 30),
        pool={"num_blocks": 4},
        scheduler={"preemption": "lowest_priority"},
    )
    assert column(run, "preemptions") == {"lazy": 1, "keen": 0}
    assert run.summary["counters"]["preempted_in_batch"] == 1
    assert run.steps["batch_tokens"].tolist()[:5] == [50, 2, 2, 1, 1]


class LongestPromptFirst:
    def key(self, request):
        return -request.prompt_len


class NoVictim:
    def victim(self, running):
        return len(running)


class Broken:
    def key(self, request):
        return 1 / 0


class NeedsArguments(Broken):
    def __init__(self, weight):
        self.weight = weight


HERE = "tests.engine.test_scheduler"


def test_a_policy_plugs_in():
    scheduler = {"max_num_seqs": 1, "policy": f"{HERE}:LongestPromptFirst"}
    run = simulate(request("a", 8, 1), request("b", 30, 1), scheduler=scheduler)
    assert column(run, "finish_ms") == {"b": 10, "a": 20}


@pytest.mark.parametrize(
    ("scheduler", "error", "message"),
    [
        ({"policy": f"{HERE}:Missing"}, InputError, "has no Missing"),
        ({"policy": "no_such_module:Policy"}, InputError, "cannot import no_such_module"),
        ({"policy": f"{HERE}:NoVictim"}, InputError, "a class with a method `key`"),
        ({"policy": f"{HERE}:NeedsArguments"}, InputError, "cannot be built without arguments"),
        ({"policy": f"{HERE}:Broken"}, InvariantError, "ZeroDivisionError.* in key"),
        ({"preemption": f"{HERE}:NoVictim"}, InvariantError, "victim_is_running"),
    ],
)
def test_a_bad_policy_is_named(scheduler, error, message):
    with pytest.raises(error, match=message):
        simulate(request("a"), request("b"), pool={"num_blocks": 3}, scheduler=scheduler)


def test_the_queue_keeps_its_order_while_most_of_it_times_out():
    requests = [
        request(f"r{i}", 1, 1, priority=-i, timeout_ms=None if i % 25 == 0 else 5)
        for i in range(200)
    ]
    run = simulate(*requests, scheduler={"max_num_seqs": 1, "policy": "priority"}, checks="cheap")
    served = run.requests.query("outcome == 'length'").sort_values("finish_ms")["id"]
    assert served.tolist() == [f"r{i}" for i in range(175, -1, -25)]


@pytest.mark.parametrize("kind", ["synthetic", "lengths"])
def test_a_finished_run_frees_its_pool_without_the_garbage_collector(monkeypatch, backend, kind):
    if backend == "numba-cuda" and not backend.real:
        pytest.skip("too slow in Numba's simulator")
    pools, create = [], PARTS["pool"]

    def watched(*arguments, **options):
        pools.append(weakref.ref(pool := create(*arguments, **options)))
        return pool

    def run():
        simulate(request("a", 4, 2, n=2), backend=backend, model={"kind": kind}, checks="cheap")

    run()  # compiling a kernel leaves cycles of its own
    monkeypatch.setitem(PARTS, "pool", watched)
    gc.disable()
    try:
        run()
        assert pools and not any(pool() for pool in pools)
    finally:
        gc.enable()
