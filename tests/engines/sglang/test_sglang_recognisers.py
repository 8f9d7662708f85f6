"""A fault that fails as a listed finding does, in that finding's scenario, is not taken for it."""

from pathlib import Path
from pkgutil import resolve_name

import pytest

import testbed
from testbed.adapters.sglang import version
from testbed.adapters.sglang.findings import (
    CHUNK_PARKED,
    KNOWN,
    OUT_OF_MEMORY,
    STORES_PENDING,
    Shortage,
    holder_of,
)
from testbed.core.errors import InvariantError
from testbed.testing import fuzz

REPORTS = Path(__file__).parents[3] / "reports/sglang"
BATCH = "sglang.srt.managers.schedule_batch.ScheduleBatch"
SCHEDULER = "sglang.srt.managers.scheduler.Scheduler"
CACHE = "sglang.srt.mem_cache.unified_radix_cache.UnifiedRadixCache"


@pytest.fixture
def plant(monkeypatch):
    """Replaces a method with a function that is given the original first."""
    version()

    def replace(name, fault):
        original = resolve_name(name)
        monkeypatch.setattr(name, lambda *args, **keys: fault(original, *args, **keys))

    return replace


def failure(name, overrides=None):
    with pytest.raises(InvariantError) as caught:
        testbed.run(REPORTS / f"{name}.yaml", "cpu", overrides)
    error = caught.value
    listed = [f.name for f in KNOWN if error.invariant in f.invariants and f.explains(error, {})]
    return error, listed


BESIDE_A_HOLDER = [
    (
        "store-aborts-decode",
        {"pool.num_blocks": 4200},
        lambda s: s.tree_cache.ongoing_write_through,
    ),
    ("chunk-aborts-decode", {}, lambda s: s.chunked_req is not None),
]


@pytest.mark.parametrize(("name", "overrides", "is_pending"), BESIDE_A_HOLDER)
@pytest.mark.parametrize("cause", ["leak", "miscount"])
def test_another_abort_beside_a_store_or_a_chunk(plant, name, overrides, is_pending, cause):
    pending = []

    def update(original, scheduler, batch):
        batch.filter_batch()
        if (
            is_pending(scheduler)
            and len(batch.reqs) == 1
            and batch.new_tokens_required_next_decode()
        ):
            pending.append(True)
            if cause == "leak":
                pool = scheduler.token_to_kv_pool_allocator
                pool = getattr(pool, "swa_attn_allocator", pool)
                pool.alloc(pool.available_size())
        return original(scheduler, batch)

    plant(f"{SCHEDULER}.update_running_batch", update)
    if cause == "miscount":
        plant(
            f"{BATCH}.check_decode_mem", lambda f, *args, **keys: not pending and f(*args, **keys)
        )
    error, listed = failure(name, overrides)
    assert (error.invariant, listed) == ("error_has_a_cause", [])
    assert OUT_OF_MEMORY in error.facts["reason"]


FULL = Shortage(needed=2, spare=0, stores=0, chunk=0, chunk_limit=10, lost=0)
ROOMY = FULL._replace(spare=2)


@pytest.mark.parametrize(
    ("pools", "holder"),
    [
        ([FULL._replace(stores=2)], STORES_PENDING),
        ([ROOMY, FULL._replace(spare=1, chunk=1)], CHUNK_PARKED),
        ([FULL._replace(stores=1, chunk=1)], ""),  # neither has enough
        ([ROOMY._replace(stores=9, chunk=9), FULL], ""),  # they have it in the other pool
        ([ROOMY._replace(stores=9, chunk=9)], ""),  # no pool has run out
        ([FULL._replace(stores=9, chunk=9, lost=1)], ""),
        ([FULL._replace(chunk=11)], ""),
    ],
)
def test_a_holder_is_blamed_only_if_its_blocks_would_have_been_enough(pools, holder):
    assert holder_of(pools) == holder


def test_a_waiting_prefill_aborts_a_decode_without_a_window_too():
    overrides = {
        "model.kv_groups": ["full"],
        "pool.num_blocks": 1270,
        "scheduler.max_num_batched_tokens": 128,
        "engine.args": {"enable_mixed_chunk": True, "schedule_conservativeness": 0.01},
        "workload.requests.0.max_tokens": 500,
    }
    assert failure("chunk-aborts-decode", overrides)[1] == ["chunk-aborts-decode"]


def test_a_prefill_that_never_frees_its_window_has_not_starved_itself(plant):
    plant(f"{BATCH}._evict_swa", lambda *_, **__: None)
    error, listed = failure("chunk-starves-itself", {"scheduler.max_num_batched_tokens": 2048})
    assert (error.invariant, listed) == ("makes_progress", [])
    assert error.facts["stall"].chunked


def test_an_abort_that_was_ignored_before_the_retraction(plant):
    plant(f"{SCHEDULER}.process_pending_chunked_abort", lambda *_: None)
    error, listed = failure("abort-then-retraction", {"events.0.at_ms": 260})
    assert (error.invariant, listed) == ("cancelled_work_stops", [])


def test_a_request_that_had_reached_max_tokens_before_its_abort(plant):
    def ignore_the_length(original, request, *args):
        return original(request, *args) if request.to_finish else None

    plant("sglang.srt.managers.req.Req.update_finish_state", ignore_the_length)
    overrides = {"workload.requests.0.abort_after_ms": 15, "workload.requests.0.max_tokens": 5}
    error, listed = failure("abort-past-max-tokens", overrides)
    assert (error.invariant, listed) == ("stops_as_alone", [])
    assert error.events[-1].outputs.finished[0].outcome == "aborted"


def test_a_leak_beside_a_load_is_no_overdraft(plant, capsys):
    def load_and_leak(original, cache, *args, **keys):
        loaded = original(cache, *args, **keys)
        cache.token_to_kv_pool_allocator.swa_attn_allocator.alloc(16)
        return loaded

    python_tree = {"engine.args.SGLANG_UNIFIED_RADIX_TREE_CORE_BACKEND": "python"}
    plant(f"{CACHE}.load_back", load_and_leak)
    error, listed = failure("load-overdraws-window", python_tree)
    assert (error.invariant, listed) == ("no_crash", [])
    assert "Prefill out of memory" in error.detail
    printed = capsys.readouterr()
    assert (printed.out, "full_lock" in printed.err) == ("", True)  # SGLang's dump of its tree


def test_an_overdraft_of_blocks_that_a_running_request_has_behind_its_window():
    """They are in its table, and it does not lock them."""
    with pytest.raises(AssertionError, match="known finding load-overdraws-window"):
        fuzz(engine="sglang", seeds=1, first_seed=23053, strict=True)


def test_a_hit_that_is_partly_on_the_host_keeps_a_request_out():
    first = [3, 3, 0, 3, 0, 0, 1, 3, 1]
    prompts = first, first[:3], [3, 0] + [2] * 19, first + [2] * 18
    overrides = {
        "engine.args": {
            "hicache_write_policy": "write_through_selective",
            "swa_full_tokens_ratio": 27 / 128,
        },
        "model.kv_groups": ["full", {"window": 8}],
        "pool": {"block_size": 1, "num_blocks": 156, "tiers": [{"name": "host", "num_blocks": 14}]},
        "workload": {
            "requests": [
                {"id": f"turn{number}", "prompt": prompt, "max_tokens": 1}
                for number, prompt in enumerate(prompts)
            ]
        },
    }
    error, listed = failure("hit-blocks-admission", overrides)
    assert listed == ["hit-blocks-admission"]
    assert error.facts["stall"].on_host
