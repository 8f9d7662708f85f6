"""Routing, and the handoff from prefill to decode replicas."""

import pytest

from testbed.core.errors import InvariantError
from tests.support.runs import column, digests, request, simulate

SPLIT = {"prefill": 1, "transfer": {"latency_ms": 50}}


@pytest.mark.parametrize(
    ("router", "replicas"),
    [("round_robin", [0, 1, 0, 1]), ("least_loaded", [0, 1, 1, 0]), ("prefix_aware", [0, 1, 1, 1])],
)
def test_routers(router, replicas):
    prompt = list(range(40))
    run = simulate(
        request("a", max_tokens=50),
        request("b", max_tokens=1, prompt=prompt),
        request("c", max_tokens=50, at_ms=50),
        request("d", prompt=prompt, at_ms=60),
        replicas={"count": 2, "router": router},
    )
    assert list(column(run, "replica").values()) == replicas


class Last:
    def route(self, request, replicas):
        return len(replicas) - 1


class Nowhere:
    def route(self, request, replicas):
        return replicas[0]


def test_a_router_plugs_in():
    run = simulate(request("a"), replicas={"count": 3, "router": f"{__name__}:Last"})
    assert column(run, "replica") == {"a": 2}
    with pytest.raises(InvariantError, match="route_is_a_replica"):
        simulate(request("a"), replicas={"count": 3, "router": f"{__name__}:Nowhere"})


def test_the_decode_side_computes_no_prompt():
    run = simulate(request("a", 40, 3), replicas=SPLIT)
    steps = run.steps.sort_values("time_ms")
    assert steps[["replica", "batch_tokens"]].to_numpy().tolist() == [[1, 40], [0, 1], [0, 1]]
    assert (column(run, "first_token_ms"), column(run, "finish_ms")) == ({"a": 10}, {"a": 80})


def test_a_transfer_takes_as_long_as_its_bytes():
    replicas = {"prefill": 1, "transfer": {"gb_per_s": 1}}
    run = simulate(request("a", 100, 2), replicas=replicas)
    assert column(run, "finish_ms")["a"] == pytest.approx(20 + 100 * 131_072 / 1e6)


def test_the_blocks_of_an_aborted_transfer_go_to_nobody_until_the_write_ends():
    run = simulate(
        request("a", 40, 4, abort_after_ms=20),
        request("b", 40, 4, at_ms=21),
        replicas=SPLIT,
        pool={"num_blocks": 5},
    )
    assert run.summary["counters"]["abort_in_transfer"] == 1
    assert column(run, "first_token_ms")["b"] == 70  # a's write ends at 60 ms


@pytest.mark.parametrize(("retries", "outcome"), [(0, "error"), (1, "length")])
def test_reserved_blocks_come_back_when_the_prefill_side_dies(retries, outcome):
    run = simulate(
        request("a", 40, 4, retries=retries),
        request("b", 40, 4, at_ms=40),
        replicas=SPLIT | {"prefill": 2},
        pool={"num_blocks": 3},
        events=[{"at_ms": 30, "kill_replica": 1}],
    )
    assert run.summary["counters"]["prefill_died_in_transfer"] == 1
    assert column(run, "outcome") == {"a": outcome, "b": "length"}


def test_held_blocks_come_back_when_the_decode_side_dies():
    run = simulate(request("a", 40, 4), replicas=SPLIT, events=[{"at_ms": 30, "kill_replica": 0}])
    assert (column(run, "reason"), run.summary["leaked_blocks"]) == ({"a": "replica 0 died"}, 0)


@pytest.mark.parametrize("second_ms", [0, 200])
def test_the_same_request_twice_leaves_every_refcount_at_zero(second_ms):
    prompt = list(range(32))
    run = simulate(
        request("a", max_tokens=2, prompt=prompt),
        request("b", max_tokens=2, prompt=prompt, at_ms=second_ms),
        replicas=SPLIT,
    )
    assert column(run, "cached_tokens") == {"a": 0, "b": 16}
    assert column(run, "outcome") == {"a": "length", "b": "length"}
    assert run.summary["leaked_blocks"] == 0


def test_tokens_do_not_depend_on_routing_or_lost_transfers():
    kinds = [{}, {"n": 3}, {"beam_width": 2}, {"stop": ["e"]}]
    requests = [request(f"r{i}", 20 + i, 9, retries=30, **kinds[i % 4]) for i in range(12)]
    replicas = {"count": 2, "prefill": 2, "transfer": {"latency_ms": 3, "failure_rate": 0.3}}
    split = simulate(*requests, replicas=replicas, pool={"num_blocks": 8}).summary
    assert split["counters"]["transfer_failed"]
    assert split["token_digest"] == simulate(*requests).summary["token_digest"]


def test_kv_is_really_copied_on_a_gpu(gpu_backend):
    if gpu_backend == "numba-cuda" and not gpu_backend.real:
        pytest.skip("too slow in Numba's simulator")
    asked, sections = request("a", 20, 3), {"replicas": SPLIT, "checks": "cheap"}
    run = simulate(asked, backend=gpu_backend, **sections)
    assert digests(run) == digests(simulate(asked, **sections))
