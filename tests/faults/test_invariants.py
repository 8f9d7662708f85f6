"""The invariants that no planted fault exercises can fail too: each meets a mistake of its kind."""

import numpy as np
import pytest

from testbed.backends import cpu_sampling
from testbed.backends.cpu_pool import CpuPool
from testbed.core.errors import InvariantError
from testbed.engine.engine import Engine
from testbed.engine.forks import Forks
from testbed.serving.front_end import FrontEnd
from testbed.serving.handoff import Handoff
from testbed.serving.outputs import Outputs
from testbed.serving.streamer import Streamer
from tests.support.runs import request, simulate

TWICE = [request("a", prompt=list(range(40)), max_tokens=2, at_ms=at_ms) for at_ms in (0, 100)]
HANDOFF = {"replicas": {"prefill": 1, "transfer": {"latency_ms": 50}}}


def never_keys(sound, pool, seqs, counts, tokens):
    sound(pool, seqs, counts, tokens + 1)


def stuck_position(sound, call):
    settings = sound(call)
    settings["position"] = 0
    return settings


def loose_top_p(sound, call):
    settings = sound(call)
    settings["top_p"] += 0.01
    return settings


def copies_nothing(sound, forks, slots, parents):
    return len(forks.pool.reparent(slots, parents))


def keeps_a_table(sound, front_end, calls):
    front_end.owners = {call.request.id: call for call in calls}
    return sound(front_end, calls)


def closes_at_once(sound, handoff, transfer):
    handoff._close(transfer, copied=False)


def ignores_it(sound, *arguments):
    pass


def never_retries(sound, front_end, job, reason):
    front_end.cancel(job.call, ("error", reason))


def raises(sound, *arguments):
    raise KeyError("lost")


def raises_for_b(sound, outputs, job, *arguments):
    return raises(sound) if job.id == "b" else sound(outputs, job, *arguments)


def sends_at_once(sound, streamer, job):
    streamer._send(job, job.sample, job.transcript, None)


def twice(sound, *arguments):
    sound(*arguments)
    sound(*arguments)


def aborts_every_id_that_begins_so(sound, front_end, name):
    for each in [each for each in front_end.live if each.startswith(name)]:
        sound(front_end, each)


def rounds_up(sound, call):
    settings = sound(call)
    settings["seed"] += np.uint64(1)
    return settings


def event(at_ms, **action):
    return {"events": [{"at_ms": at_ms, **action}]}


CASES = [
    ("default_policy", CpuPool, "insert", never_keys, TWICE, {}),
    ("kv_matches_tokens", Forks, "reparent", copies_nothing, [request("a", 5, n=2)], {}),
    ("draw_follows_seed", cpu_sampling, "_settings", stuck_position, [request("a")], {}),
    ("draw_follows_seed", cpu_sampling, "_settings", rounds_up, [request("a")],
     {"sampling": {"algorithm": "rejection", "top_k": 5}}),
    ("probs_match_reference", cpu_sampling, "_settings", loose_top_p, [request("a")],
     {"sampling": {"top_p": 0.9}}),
    ("no_state_at_idle", FrontEnd, "register", keeps_a_table, [request("a")], {}),
    ("held_until_transfer_ends", Handoff, "abandon", closes_at_once, [request("a")],
     HANDOFF | event(30, abort="a")),
    ("dead_replicas_do_nothing", Handoff, "source_died", ignores_it, [request("a")],
     HANDOFF | event(30, kill_replica=1)),
    ("retries_are_bounded", FrontEnd, "fail", never_retries, [request("a", retries=1)],
     HANDOFF | event(0, fail_transfer="a")),
    ("cancelled_work_stops", Engine, "abort", ignores_it, [request("a")], event(25, abort="a")),
    ("timeout_on_time", FrontEnd, "expire", ignores_it, [request("a", timeout_ms=25)], {}),
    ("events_touch_only_their_request", FrontEnd, "abort", aborts_every_id_that_begins_so,
     [request("r_1"), request("r_10")], event(25, abort="r_1")),
    ("batch_is_all_or_nothing", FrontEnd, "register", ignores_it, [request("a"), request("a")], {}),
    ("completed_once", FrontEnd, "teardown", twice, [request("a")], {}),
    ("no_crash", FrontEnd, "close_connection", raises, [request("a")], {}),
    ("dispatch_drains", Outputs, "take", raises_for_b, [request("a"), request("b")], {}),
    ("chunks_on_time", Streamer, "update", sends_at_once, [request("a", stream_interval=4)], {}),
]  # fmt: skip


@pytest.mark.parametrize(
    ("invariant", "owner", "name", "mistake", "requests", "sections"),
    CASES,
    ids=[f"{case[0]}-{case[3].__name__}" for case in CASES],
)
def test_a_mistake_breaks(invariant, owner, name, mistake, requests, sections, monkeypatch):
    assert simulate(*requests, **sections).summary["open_requests"] == 0
    sound = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *arguments: mistake(sound, *arguments))
    with pytest.raises(InvariantError) as caught:
        simulate(*requests, **sections)
    assert caught.value.invariant == invariant, caught.value
