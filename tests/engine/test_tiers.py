"""KV below the device and between replicas, and the links that it crosses."""

import pytest

import testbed
from testbed.core.errors import InputError
from testbed.core.outputs import Transfer
from testbed.sim.clock import Clock
from testbed.sim.link import Link
from tests.support.runs import column, digests, request, simulate

# 64 tokens of the default model's KV cross such a link in 8 ms.
RATE = 64 * 131_072 / 8e6
# Each prompt is computed, pushed off the device, and asked for again.
TURNS = [request(name, 70, 2, at_ms=100 * i) for i, name in enumerate("abab")]


def tiered(*requests, blocks=5, host=(), **sections):
    tier = {"name": "host", "num_blocks": 64, **dict(host)}
    return simulate(*requests, pool={"num_blocks": blocks, "tiers": [tier]}, **sections)


@pytest.mark.parametrize("in_flight", [1, 2])
def test_hits_come_up_and_change_no_token(backend, in_flight):
    if backend == "numba-cuda" and not backend.real:
        pytest.skip("too slow in Numba's simulator")
    sections = {"scheduler": {"steps_in_flight": in_flight}, "streaming": {"save_chunks": True}}
    run = tiered(*TURNS, host={"gb_per_s": RATE}, backend=backend, **sections)
    assert run.summary["cached_tokens_by_tier"] == {"device": 0, "host": 128}
    assert column(run, "first_token_ms") == {"a": [10, 218], "b": [110, 318]}
    assert column(run, "cached_tokens_by_tier")["a"][1] == {"device": 0, "host": 64}
    assert run.chunks["cached_tokens_by_tier"].iloc[-1] == {"device": 0, "host": 64}
    assert digests(run)[1] == digests(simulate(*TURNS))[1]


def test_a_load_stalls_nobody_else():
    steady = request("steady", 4, 8, at_ms=195)
    run = tiered(*TURNS[:3], steady, blocks=6, host={"latency_ms": 50})
    assert column(run, "finish_ms")["steady"] == 275
    assert column(run, "first_token_ms")["a"][1] == 265


def test_loads_that_fail_are_recomputed():
    events = [{"at_ms": 200, "fail_transfer": "a"}]
    run = tiered(*TURNS, host={"latency_ms": 5}, events=events)
    assert column(run, "cached_tokens") == {"a": [0, 0], "b": [0, 64]}
    assert column(run, "first_token_ms")["a"][1] == 215
    assert digests(run)[1] == digests(simulate(*TURNS))[1]


def test_a_store_that_fails_leaves_nothing_to_hit():
    assert tiered(*TURNS, host={"failure_rate": 1}).summary["cached_tokens"] == 0


def test_an_aborted_load_keeps_its_blocks_until_it_ends():
    aborted, waits = TURNS[2] | {"abort_after_ms": 5}, request("c", 70, 1, at_ms=210)
    run = tiered(*TURNS[:2], aborted, waits, host={"latency_ms": 50})
    assert column(run, "admitted_ms")["c"] == 250


def test_a_load_that_waits_for_a_step_never_starts_after_its_abort():
    steady, aborted = request("steady", 4, 8, at_ms=195), TURNS[2] | {"abort_after_ms": 8}
    sections = {"blocks": 6, "scheduler": {"steps_in_flight": 2}}
    counters = tiered(*TURNS[:2], steady, aborted, **sections).summary["counters"]
    assert counters["load_behind_step"] == counters["load_cancelled"] == 1
    assert counters["transfer"] == counters["tier_store"]


@pytest.mark.parametrize("in_flight", [1, 2])
@pytest.mark.parametrize("first", [{"abort_after_ms": 25}, {"timeout_ms": 25}])
def test_the_kv_of_a_request_that_does_not_complete_goes_down(first, in_flight):
    cut_short = TURNS[0] | {"max_tokens": 9} | first
    run = tiered(cut_short, *TURNS[1:3], scheduler={"steps_in_flight": in_flight})
    assert run.summary["cached_tokens_by_tier"] == {"device": 0, "host": 64}


@pytest.mark.parametrize(("in_flight", "saved"), [(1, 32), (2, 16)])  # its last step is in flight
def test_a_preempted_request_loads_what_the_device_has_evicted(in_flight, saved):
    requests, scheduler = [request(name, 30, 45) for name in "ab"], {"steps_in_flight": in_flight}
    run = tiered(*requests, scheduler=scheduler)
    alone = simulate(*requests, pool={"num_blocks": 5}, scheduler=scheduler)
    assert run.summary["preemptions"] == run.summary["counters"]["tier_load"] == 1
    assert run.steps["batch_tokens"].sum() == alone.steps["batch_tokens"].sum() - saved
    assert digests(run)[1] == digests(alone)[1]


def test_a_prefill_replica_stores_what_it_hands_over():
    run = tiered(*TURNS, replicas={"prefill": 1})
    assert run.summary["cached_tokens_by_tier"] == {"device": 0, "host": 128}


def test_a_small_device_over_a_host_tier_hits_as_one_large_pool(data):
    scenario = {
        "model": {"kind": "lengths"},
        "pool": {"num_blocks": 3000, "block_size": 512},
        "scheduler": {"max_num_seqs": 1, "max_num_batched_tokens": 131_072},
        "workload": {"trace": data / "traces/mooncake_conversation.jsonl"},
    }
    tiers = {"pool.tiers": [{"name": "host", "num_blocks": 250_000}]}
    summary = testbed.run(scenario, "cpu", tiers).summary
    assert summary["cached_tokens"] == sum(summary["cached_tokens_by_tier"].values()) == 54_063_104


def test_transfers_share_a_link():
    clock, ends = Clock(), {}
    link = Link(clock, latency_ns=5, ns_per_token=1.0, failure_rate=0)

    def done(transfer):
        ends[transfer.handle] = clock.now

    for handle, (at, tokens) in enumerate([(0, 100), (50, 10), (1000, 7)]):
        transfer = Transfer(handle, "load", "host", [], [], 0, tokens)
        clock.at(at, lambda each: link.send(each, done), transfer)
    clock.run()
    assert ends == {1: 75, 0: 115, 2: 1012}


@pytest.mark.parametrize(("version", "finish_ms"), [(1, 28), (2, 36)])
def test_handoffs_share_their_link_since_version_2(version, finish_ms):
    replicas = {"prefill": 1, "transfer": {"gb_per_s": RATE}}
    run = simulate(request("a", 64, 2), request("b", 64, 2), replicas=replicas, version=version)
    assert max(column(run, "finish_ms").values()) == finish_ms


def test_the_prefill_side_has_settings_of_its_own():
    own = {"max_num_batched_tokens": 16, "num_blocks": 4, "steps_in_flight": 2}
    requests = request("a", 60, 20), request("too-long", 70, 1)
    run = simulate(*requests, replicas={"prefill": 1, "prefill_settings": own})
    assert column(run, "outcome") == {"a": "length", "too-long": "rejected"}
    assert column(run, "first_token_ms")["a"] == 40


def test_tiers_need_names_of_their_own():
    with pytest.raises(InputError, match="a name of its own"):
        tiered(request("a"), host={"name": "device"})


def test_a_tier_holds_as_many_blocks_as_it_has_and_works_without_the_prefix_cache():
    pool = {"prefix_cache": False, "tiers": [{"name": "host", "num_blocks": 4}]}
    run = simulate(TURNS[0], TURNS[2], pool=pool)
    assert run.summary["cached_tokens_by_tier"] == {"device": 0, "host": 64}


def test_a_full_prefill_pool_still_hands_over_to_a_larger_one():
    run = simulate(
        request("a", 64, 3), replicas={"prefill": 1, "prefill_settings": {"num_blocks": 4}}
    )
    assert (column(run, "outcome"), column(run, "replica")) == ({"a": "length"}, {"a": 0})


def test_a_request_that_stays_on_a_prefill_replica_waits_for_its_drafts_in_flight():
    stays = request("too-long-to-hand-over", 80, 12)
    replicas = {"prefill": 1, "prefill_settings": {"num_blocks": 64, "steps_in_flight": 2}}
    sections = {"replicas": replicas, "pool": {"num_blocks": 4}}
    run = simulate(stays, speculative={"draft_tokens": 2, "acceptance": 0.5}, **sections)
    assert column(run, "tokens") == column(simulate(stays), "tokens")


@pytest.mark.parametrize(("prefill", "decode", "replica"), [(1, 2048, 1), (2048, 1, 0)])
def test_windows_are_handed_over_if_they_fit_with_the_decode_sides_steps(prefill, decode, replica):
    own = {"num_blocks": 64, "max_num_batched_tokens": prefill}
    run = simulate(
        request("a", 18, 2),
        model={"kv_groups": ["full", {"window": 1}]},
        pool={"block_size": 3, "num_blocks": 12},
        scheduler={"max_num_batched_tokens": decode},
        replicas={"prefill": 1, "prefill_settings": own},
    )
    assert (column(run, "outcome"), column(run, "replica")) == ({"a": "length"}, {"a": replica})
