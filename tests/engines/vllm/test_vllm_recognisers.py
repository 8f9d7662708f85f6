"""A failure that looks like a listed finding, and has another cause, is not taken for it.

Each case changes a finding's scenario so that vLLM passes, and then plants a fault.
"""

import pkgutil
from pathlib import Path

import pytest

import testbed
from testbed.adapters.vllm.findings import KNOWN
from testbed.core.errors import InvariantError
from testbed.core.events import TransferEnded
from testbed.scenario.read import Draft
from testbed.tools.fuzz.trial import try_scenario

FOLDER = Path(__file__).parents[3] / "reports/vllm"
SCHEDULER = "vllm.v1.core.sched.scheduler.Scheduler"
MANAGER = "vllm.v1.core.kv_cache_manager.KVCacheManager"
COORDINATOR = "vllm.v1.core.kv_cache_coordinator.KVCacheCoordinator"


def loads_reserve_nothing():
    return f"{SCHEDULER}._inflight_prefill_reserved_blocks", lambda real, self: 0


def watermark_ignored():
    return sets_field("watermark_blocks", 0, MANAGER)


def nothing_is_admitted():
    return f"{SCHEDULER}._next_waiting_queue", lambda real, *given: None


def never_freed(handle):
    return f"{MANAGER}.free", lambda real, self, r: r.request_id == handle or real(self, r)


def miscount(blocks, when):
    def count(real, self, **given):
        return real(self, **given) + blocks * when(**given)

    return f"{COORDINATOR}.get_num_blocks_to_allocate", count


def after_a_load(request_id, num_local_computed_tokens, **_):
    return request_id in "23" and num_local_computed_tokens > 0


def sets_field(field, value, owner=SCHEDULER):
    def start(real, self, **given):
        real(self, **given)
        setattr(self, field, value)

    return f"{owner}.__init__", start


def changes_steps(change):
    def schedule(real, *given):
        change(step := real(*given))
        return step

    return f"{SCHEDULER}.schedule", schedule


def copies_in_place(step):
    if step.scheduled_new_reqs and (copies := step.kv_cache_block_copies):
        step.kv_cache_block_copies = [c._replace(src_block_id=c.dst_block_id) for c in copies]


def last_blocks_alias():
    """In the last chunk of a request that has been preempted."""

    def allocate(real, self, request, tokens, **given):
        blocks = real(self, request, tokens, **given)
        if blocks and request.num_preemptions and request.num_computed_tokens + tokens == 160:
            (new,) = blocks.blocks
            return self.create_kv_cache_blocks(([*new[:-1], new[-2]],))
        return blocks

    return f"{MANAGER}.allocate_slots", allocate


def requests(*rows):
    keys = ("id", "at_ms", "prompt_len", "max_tokens", "priority")
    return {"workload": {"requests": [dict(zip(keys, row, strict=False)) for row in rows]}}


CASES = {
    "a victim later gets a wrong block": (
        "withdrawn_victim",
        {"pool.prefix_cache": False},
        last_blocks_alias(),
        "kv_matches_tokens",
    ),
    "a block is copied to itself": (
        "chained_copies",
        requests(("a", 0, 100, 1), ("a", 1000, 600, 1)),
        changes_steps(copies_in_place),
        "kv_matches_tokens",
    ),
    "too much is kept for drafts": (
        "drafts_keep_a_load_out",
        {"pool.num_blocks": 17},
        sets_field("_spec_decode_step_blocks", 2),
        "makes_progress",
    ),
    "a reservation is ignored": (
        "load_reserves_no_window",
        {"pool.num_blocks": 175}
        | requests(("a", 0, 1793, 1), ("b", 0, 641, 1), ("a", 1000, 2048, 1), ("b", 1000, 641, 1)),
        loads_reserve_nothing(),
        "makes_progress",
    ),
    "a loaded request counts too many blocks": (
        "load_reserves_no_copy",
        {"pool.num_blocks": 12},
        miscount(2, after_a_load),
        "makes_progress",
    ),
    "a prompt counts too many blocks after a failed load": (
        "failed_load_blocks_queue",
        {"pool.num_blocks": 400},
        miscount(300, lambda total_computed_tokens, **_: total_computed_tokens == 0),
        "makes_progress",
    ),
    "a partial hit counts too many blocks": (
        "partial_hit_never_fits",
        {"pool.num_blocks": 6} | requests(("a", 0, 550, 1), ("a", 1000, 550, 1)),
        miscount(2, lambda new_computed_blocks, **_: any(new_computed_blocks)),
        "makes_progress",
    ),
    "a synchronous load counts no blocks": (
        "mamba_load_overdraws_pool",
        {"pool.num_blocks": 4},
        miscount(-3, lambda request_id, **_: request_id == "2"),
        "no_crash",
    ),
    "a local hit ignores the watermark, behind a synchronous load": (
        "mamba_load_overdraws_pool",
        {"pool.num_blocks": 11, "engine.args.watermark": 0.2}
        | requests(
            *[("a", 0, 300, 1), ("b", 950, 300, 1), ("c", 1000, 10, 20)],
            *[("a", 1100, 300, 1), ("b", 1100, 300, 1)],
        ),
        watermark_ignored(),
        "step_within_limits",
    ),
    "leaked blocks are missed by two loads": (
        "mamba_load_overtakes",
        {"pool.num_blocks": 11}
        | requests(
            *[("a", 0, 1100, 1), ("b", 400, 300, 1), ("c", 950, 10, 1)],
            *[("a", 1000, 1100, 1), ("b", 1001, 700, 1, -1)],
        ),
        never_freed("2"),
        "makes_progress",
    ),
    "an urgent load takes the reservation of another": (
        "urgent_load_overtakes",
        {"pool.num_blocks": 82},
        loads_reserve_nothing(),
        "makes_progress",
    ),
    "a later chunk counts too many blocks": (
        "lookahead_outgrows_window",
        {"pool.num_blocks": 30},
        miscount(10, lambda total_computed_tokens, **_: total_computed_tokens > 0),
        "makes_progress",
    ),
    "the queue is never read": (
        "mamba_chunk_never_aligns",
        {"workload.requests.0.prompt_len": 100},
        nothing_is_admitted(),
        "makes_progress",
    ),
    "another assertion fails after a padded row": (
        "threshold_cuts_padding",
        {"engine.args.long_prefill_token_threshold": 4},
        sets_field("max_num_running_reqs", 1),
        "no_crash",
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_another_cause_is_a_new_failure(case, monkeypatch):
    name, overrides, (target, fault), invariant = CASES[case]
    data = Draft.of(FOLDER / f"{name}.yaml").changed(overrides).data
    monkeypatch.chdir(FOLDER)
    assert try_scenario(data, ("cpu",)).message == ""
    real = pkgutil.resolve_name(target)
    monkeypatch.setattr(target, lambda *given, **named: fault(real, *given, **named))
    verdict = try_scenario(data, ("cpu",))
    assert (verdict.invariant, verdict.known) == (invariant, None), verdict.message


def test_a_null_block_after_a_failed_load_is_a_new_failure():
    path = FOLDER / "window_after_whole_load.yaml"
    with pytest.raises(InvariantError) as failure:
        testbed.run(path, "cpu")
    error = failure.value
    error.events = [
        event._replace(ok=False) if isinstance(event, TransferEnded) else event
        for event in error.events
    ]
    assert not any(finding.explains(error, Draft.of(path).data) for finding in KNOWN)
