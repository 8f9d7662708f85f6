"""What policies and routers see, and how they are named."""

import pytest

import testbed
from testbed.core.errors import InputError, InvariantError
from tests.support.runs import column, request, simulate

HERE = "tests.engine.test_policies"
WARM = list(range(40))


def order(run):
    return run.requests.sort_values("admitted_ms")["id"].tolist()


class MostCached:
    def key(self, request):
        return -request.cached_tokens


class Favours:
    def __init__(self, tenant):
        self.tenant = tenant

    def key(self, request):
        return request.tenant != self.tenant


@pytest.mark.parametrize("policy", ["longest_prefix", MostCached])
def test_a_policy_sees_the_real_hits(policy):
    run = simulate(
        request("first", max_tokens=4, prompt=WARM),
        request("cold", 40, 1, at_ms=15),
        request("warm", max_tokens=1, prompt=WARM, at_ms=16),
        scheduler={"max_num_seqs": 1, "policy": policy},
    )
    assert order(run) == ["first", "warm", "cold"]


def test_a_rank_follows_the_cache_while_requests_wait():
    requests = [request("first", max_tokens=4, prompt=WARM), request("cold", 40, 1)]
    requests.append(request("warm", max_tokens=1, prompt=WARM))
    run = simulate(*requests, scheduler={"max_num_seqs": 1, "policy": "longest_prefix"})
    assert order(run) == ["first", "warm", "cold"]


def test_fair_shares_follow_the_weights():
    requests = [request(f"{t}{i}", 8, 2, tenant=t) for t in "ab" for i in range(12)]
    policy = {"plugin": "fair_share", "args": {"weights": {"b": 3}}}
    run = simulate(*requests, scheduler={"max_num_seqs": 1, "policy": policy})
    assert sorted(name[0] for name in order(run)[:12]) == [*"aaa", *"b" * 9]


def test_a_tenant_that_was_away_has_saved_nothing_up():
    requests = [request(f"a{i}", 8, 1, tenant="a") for i in range(12)]
    requests += [request(f"b{i}", 8, 1, tenant="b", at_ms=55) for i in range(4)]
    run = simulate(*requests, scheduler={"max_num_seqs": 1, "policy": "fair_share"})
    assert "".join(name[0] for name in order(run)[6:13]) == "bababab"


def test_a_plug_in_takes_arguments_and_replays_from_its_folder(tmp_path):
    scenario = {
        "scheduler": {
            "max_num_seqs": 1,
            "policy": {"plugin": f"{HERE}:Favours", "args": {"tenant": "y"}},
        },
        "workload": {"requests": [request("x", tenant="x"), request("y", tenant="y")]},
    }
    with pytest.raises(InputError, match="--allow-plugins"):
        testbed.run(scenario, "cpu")
    run = testbed.run(scenario, "cpu", out=tmp_path / "run", allow_plugins=True)
    again = testbed.run(tmp_path / "run", "cpu", allow_plugins=True)
    assert order(run) == order(again) == ["y", "x"]


@pytest.mark.parametrize(
    ("policy", "message"),
    [
        ({"plugin": "fair_share", "args": {"weight": 1}}, "with the arguments weight"),
        ({"plugin": "fair_share", "args": {"weights": {"a": 0}}}, "above 0"),
        (MostCached(), "a name or a class"),
        ({"plugin": "fair"}, "scheduler.policy: should be fcfs or"),
        ({"plugin": "sjf", "arg": {}}, "scheduler.policy.arg"),
    ],
)
def test_bad_arguments_are_named(policy, message):
    with pytest.raises(InputError, match=message):
        simulate(request("a"), scheduler={"policy": policy})


def test_a_class_is_passed_as_it_is_and_sees_only_what_is_documented():
    seen = []

    class Looks:
        def rank(self, waiting, replica):
            seen.append((replica.now_ns, replica.free_blocks, replica.queued_tokens, replica.load))
            names = [{n for n in dir(view) if n[0] != "_"} for view in (waiting[0], replica)]
            assert names[0] == {
                *("id", "arrival_ns", "priority", "tenant", "prompt_len", "max_tokens"),
                *("output_tokens", "cached_tokens"),
            }
            assert names[1] == {"now_ns", "free_blocks", "queued_tokens", "load", "cached_tokens"}
            return [0] * len(waiting)

    requests = [request("a", 20, 1, at_ms=3), request("b", 5, 1, at_ms=3)]
    scenario = {"pool": {"num_blocks": 9}, "workload": {"requests": requests}}
    testbed.run(scenario, "cpu", {"scheduler.policy": Looks})
    assert seen == [(3_000_000, 9, 25, 2), (3_000_000, 7, 5, 2)]


def test_a_rank_that_changes_with_time_is_asked_at_every_step():
    class HeadGivesWay:
        def rank(self, waiting, replica):
            return [r.prompt_len if replica.now_ns >= 50e6 else 0 for r in waiting]

    requests = request("runs", 17, 14), request("large", 40, 1), request("small", 4, 1)
    sections = {"pool": {"num_blocks": 4}, "scheduler": {"policy": HeadGivesWay}}
    assert column(simulate(*requests, **sections, checks="cheap"), "admitted_ms")["small"] == 50


def test_a_rank_needs_a_value_for_each_request():
    class Short:
        def rank(self, waiting, replica):
            return []

    with pytest.raises(InvariantError, match="one_rank_each"):
        simulate(request("a"), scheduler={"policy": Short})


def test_a_router_sees_blocks_and_queues_but_no_hits_without_a_replica():
    class Emptiest:
        def route(self, request, replicas):
            return max(range(2), key=lambda at: replicas[at].free_blocks)

    class Mistaken:
        def route(self, request, replicas):
            return request.cached_tokens

    requests = request("a", 60), request("b", 4, at_ms=5), request("c", 4, at_ms=10)
    run = simulate(*requests, replicas={"count": 2, "router": Emptiest})
    assert column(run, "replica") == {"a": 0, "b": 1, "c": 1}
    with pytest.raises(InputError, match=r"replica\.cached_tokens\(request\)"):
        simulate(*requests, replicas={"count": 2, "router": Mistaken})


def test_a_sweep_takes_classes_too():
    scenario = {"workload": {"requests": [request("a")]}, "scheduler": {"policy": MostCached}}
    table = testbed.sweep(scenario, {"pool.num_blocks": [8, 9]}, backend="cpu", workers=2)
    assert table["completed_share"].tolist() == [1, 1]
