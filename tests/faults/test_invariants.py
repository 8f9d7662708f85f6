"""The invariants that no planted fault exercises can fail too: each meets a mistake of its kind."""

from dataclasses import replace

import numpy as np
import pytest

from testbed.backends import cpu_sampling
from testbed.backends.cpu_pool import CpuPool
from testbed.core.errors import InvariantError
from testbed.core.outputs import Finished
from testbed.kv.connector import KVConnector
from testbed.runners.runner import Runner
from testbed.scheduler.batch import RunningBatch
from testbed.scheduler.lifecycle import Lifecycle
from testbed.scheduler.loads import Loads
from testbed.scheduler.policies import LastAdmitted, LowestPriority, Priority
from testbed.scheduler.queue import WaitingQueue
from testbed.scheduler.scheduler import BuiltinScheduler, Config
from testbed.serving.cluster import Cluster
from testbed.serving.front_end import FrontEnd
from testbed.serving.output_buffer import OutputBuffer
from testbed.serving.outputs import Outputs
from testbed.serving.results import Results
from testbed.serving.streamer import Streamer
from testbed.sim.engine import Engine
from testbed.tools.fuzz.base import Base
from testbed.tools.fuzz.generate import generate
from testbed.tools.fuzz.trial import try_scenario
from tests.support.runs import request, simulate

ONE, TWO = [request("a")], [request("a"), request("b")]
TWICE = [request("a", prompt=list(range(40)), max_tokens=2, at_ms=at_ms) for at_ms in (0, 100)]
HANDOFF = {"replicas": {"prefill": 1, "transfer": {"latency_ms": 50}}}
TIGHT = {"pool": {"num_blocks": 3}}


def never_keys(sound, pool, seqs, tokens, *rest):
    sound(pool, seqs, tokens + 1, *rest)


def changed_setting(name, change):
    def wrong_setting(sound, call):
        settings = sound(call)
        settings[name] = change(settings[name])
        return settings

    return wrong_setting


def keeps_a_table(sound, front_end, calls):
    front_end.owners = {call.request.id: call for call in calls}
    return sound(front_end, calls)


def ignores_it(sound, *arguments):
    pass


def never_retries(sound, front_end, job, reason):
    front_end.cancel(job.call, ("error", reason))


def raises(sound, *arguments):
    raise KeyError("lost")


def raises_for_b(sound, outputs, job, *arguments):
    return raises(sound) if job.request.id == "b" else sound(outputs, job, *arguments)


def sends_at_once(sound, streamer, job, transcript, now_ns):
    streamer._send(job, job.sample, transcript, None, now_ns)


def twice(sound, *arguments):
    sound(*arguments)
    sound(*arguments)


def aborts_every_id_that_begins_so(sound, front_end, name):
    for each in [each for each in front_end.live if each.startswith(name)]:
        sound(front_end, each)


def holds_nothing(sound, connector, transfer, blocks, *rest):
    sound(connector, transfer, blocks[:0], *rest)


def forgets_the_death(sound, cluster, engine, reason):
    held, cluster.held = cluster.held, {}
    sound(cluster, engine, reason)
    cluster.held = held


def keeps_its_blocks(sound, batch, state):
    state.rows = 0
    batch.order.remove(state.slots[0])
    sound(batch, state)


def skips_the_wait(sound, front_end, call):
    delays, front_end.delays = front_end.delays, replace(front_end.delays, tokenize_ns=0)
    sound(front_end, call)
    front_end.delays = delays


def runs_first(sound, batch, *arguments):
    sound(batch, *arguments)
    batch.order.insert(0, batch.order.pop())


def without_a_reason(sound, results, job, sample, ending, *rest):
    sound(results, job, sample, (ending[0], ""), *rest)


def drops_a_token(sound, streamer, job, sample, transcript, *rest):
    transcript.sent_tokens = len(transcript.tokens)
    sound(streamer, job, sample, transcript, *rest)


def gives_up(sound, lifecycle, state):
    lifecycle.finish(state, Finished(state.handle, "error", "no luck"))


def another_seed(sound, runner, plan):
    return sound(runner, replace(plan, new=[replace(new, seed=1) for new in plan.new]))


def shifts_logprobs_in_spans(sound, buffer, handles, tokens, logprobs, ends_ns):
    if len(ends_ns) > 1:
        logprobs = logprobs._replace(sampled=logprobs.sampled[::-1].copy())
    sound(buffer, handles, tokens, logprobs, ends_ns)


def answers(value):
    def constant(sound, *arguments):
        return value

    return constant


def event(at_ms, **action):
    return {"events": [{"at_ms": at_ms, **action}]}


CASES = [
    ("default_policy", CpuPool, "insert_tokens", never_keys,
     [request("a", prompt=list(range(40)), max_tokens=2, at_ms=at) for at in (0, 100)],
     {"scheduler": {"max_num_batched_tokens": 16}}),
    ("kv_matches_tokens", Runner, "copy_blocks", ignores_it, [request("a", 5, n=2)], {}),
    ("draw_follows_seed", cpu_sampling, "_settings", changed_setting("position", lambda at: 0),
     ONE, {}),
    ("draw_follows_seed", cpu_sampling, "_settings",
     changed_setting("seed", lambda seed: seed + np.uint64(1)), ONE,
     {"sampling": {"algorithm": "rejection", "top_k": 5}}),
    ("probs_match_reference", cpu_sampling, "_settings",
     changed_setting("top_p", lambda p: p + 0.01), ONE, {"sampling": {"top_p": 0.9}}),
    ("equals_run_alone", Runner, "execute", another_seed, ONE, {}),
    ("error_has_a_cause", Lifecycle, "preempt", gives_up, TWO, TIGHT),
    ("no_state_at_idle", FrontEnd, "register", keeps_a_table, ONE, {}),
    ("no_leaked_blocks", KVConnector, "release_handoff", ignores_it, ONE, HANDOFF),
    ("refcounts", RunningBatch, "free", keeps_its_blocks, [request("a", max_tokens=2)], {}),
    ("makes_progress", Loads, "send", ignores_it, ONE, HANDOFF),
    ("held_until_transfer_ends", KVConnector, "_hold", holds_nothing, ONE,
     HANDOFF | event(30, abort="a")),
    ("dead_replicas_do_nothing", Cluster, "kill", forgets_the_death, ONE,
     HANDOFF | event(30, kill_replica=1)),
    ("retries_are_bounded", FrontEnd, "fail", never_retries, [request("a", retries=1)],
     HANDOFF | event(0, fail_transfer="a")),
    ("cancelled_work_stops", Engine, "abort", ignores_it, ONE, event(25, abort="a")),
    ("delays_hold", FrontEnd, "_start_attempt", skips_the_wait, ONE,
     {"delays": {"tokenize_ms": 5}}),
    ("timeout_on_time", FrontEnd, "expire", ignores_it, [request("a", timeout_ms=25)], {}),
    ("events_touch_only_their_request", FrontEnd, "abort", aborts_every_id_that_begins_so,
     [request("r_1"), request("r_10")], event(25, abort="r_1")),
    ("batch_is_all_or_nothing", FrontEnd, "register", ignores_it, [request("a"), request("a")], {}),
    ("rejection_has_a_cause", BuiltinScheduler, "refusal", answers("too large"), ONE, {}),
    ("ends_with_a_reason", Results, "_record", without_a_reason, ONE, event(25, abort="a")),
    ("one_final_chunk", FrontEnd, "teardown", twice, ONE, {}),
    ("no_crash", FrontEnd, "close_connection", raises, ONE, {}),
    ("dispatch_drains", Outputs, "take", raises_for_b, TWO, {}),
    ("chunks_on_time", Streamer, "update", sends_at_once, [request("a", stream_interval=4)], {}),
    ("chunks_add_up", Streamer, "finish", drops_a_token, ONE, {}),
    ("step_within_limits", Config, "num_slots", answers(8), TWO,
     {"scheduler": {"max_num_seqs": 1}}),
    ("served_in_order", RunningBatch, "start", runs_first, TWO, {}),
    ("preempted_in_order", LastAdmitted, "victim", answers(0),
     [request("a", 8, 20), request("b", 8, 20)], TIGHT),
    ("spans_equal_single_steps", OutputBuffer, "append", shifts_logprobs_in_spans, ONE,
     {"sampling": {"logprobs": "raw"}}),
]  # fmt: skip


def plant(monkeypatch, owner, name, mistake):
    sound = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args, **keys: mistake(sound, *args, *keys.values()))


@pytest.mark.parametrize(
    ("invariant", "owner", "name", "mistake", "requests", "sections"),
    CASES,
    ids=[f"{case[0]}-{case[3].__name__}" for case in CASES],
)
def test_a_mistake_breaks(invariant, owner, name, mistake, requests, sections, monkeypatch):
    assert simulate(*requests, **sections).summary["open_requests"] == 0
    plant(monkeypatch, owner, name, mistake)
    with pytest.raises(InvariantError) as caught:
        simulate(*requests, **sections)
    assert caught.value.invariant == invariant, caught.value


def goes_to_the_back(sound, queue, state, first=False):
    sound(queue, state)


def always_admits(sound, *arguments):
    sound(*arguments)
    return True


@pytest.mark.parametrize(
    ("invariant", "owner", "name", "mistake"),
    [
        ("admitted_in_order", Priority, "key", answers(0)),
        ("preempted_in_order", LowestPriority, "victim", answers(0)),
        ("admitted_in_order", WaitingQueue, "push", goes_to_the_back),
        ("preempting_step_admits_none", BuiltinScheduler, "_schedule_running", always_admits),
    ],
)
def test_the_fuzzer_finds_a_wrong_order(invariant, owner, name, mistake, monkeypatch):
    plant(monkeypatch, owner, name, mistake)
    broken = (try_scenario(generate(seed, Base()), ("cpu",)).invariant for seed in range(300))
    assert invariant in broken


def test_a_queued_handoff_is_cancelled_by_a_timeout_that_frees_its_source():
    late = request("a", 1, 3, timeout_ms=15, retries=1)
    sections = {"scheduler": {"steps_in_flight": 2}, "replicas": {"prefill": 1}}
    sections["cost"] = {"kind": "roofline"}
    counters = simulate(late, request("c", 1, 5), **sections).summary["counters"]
    assert counters["load_cancelled"] == 1 and "transfer_failed" not in counters
