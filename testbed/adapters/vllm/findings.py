"""The bugs of vLLM that reports/vllm.md lists, and how to tell each from any other."""

import traceback
from collections import defaultdict
from itertools import pairwise
from typing import Any

from testbed.core import events
from testbed.core.errors import InvariantError
from testbed.core.fuzzing import KnownFinding, ScenarioData
from testbed.core.pool import blocks_for

_VERSIONS = ("0.35.0",)
_WRONG_KV = ("kv_matches_tokens", "cached_block_holds_its_key")
_OVERDRAWN = ("no_crash", "step_within_limits")


def _window_after_whole_load(error: InvariantError, scenario: ScenarioData) -> bool:
    """The row that computes a loaded prompt's last token lacks just its window's first slot."""
    facts = error.facts
    groups = [group for group in scenario.get("model", {}).get("kv_groups", ()) if group != "mamba"]
    if facts.get("found") != "no block" or facts["group"] == "mamba" or not groups:
        return False
    if (group := groups[facts["group"]]) == "full":
        return False
    position, start = facts["position"], facts["start"]
    at_the_edge = position == start - group["window"] + 1
    ends_a_block = (position + 1) % scenario.get("pool", {}).get("block_size", 16) == 0
    load = _last_load(error, facts["handle"])
    return bool(
        at_the_edge and ends_a_block and load and load.ok and load.transfer.end == start + 1
    )


def _last_load(error: InvariantError, handle: int) -> events.TransferEnded | None:
    ended = (event for event in reversed(error.events) if isinstance(event, events.TransferEnded))
    return next((event for event in ended if event.transfer.handle == handle), None)


def _withdrawn_victim(error: InvariantError, scenario: ScenarioData) -> bool:
    """The block has a key that a victim left on it, for a position that it never computed."""
    if error.facts.get("found") not in ("unwritten", "other"):
        return False
    steps = defaultdict(list)
    for event in error.events:
        if isinstance(event, events.Planned) and event.plan.native:
            steps[event.replica].append(event.plan.native)
    in_flight = scenario.get("scheduler", {}).get("steps_in_flight", 1)
    return any(
        error.facts["position"] in step.unwritten.get(error.block, ())
        for planned in steps.values()
        for step in planned[-in_flight:]
    )


def _chained_copies(error: InvariantError, scenario: ScenarioData) -> bool:
    """A new row copies an attention block that another new row of its step has yet to copy."""
    return bool(error.facts.get("chained_by_admissions"))


def _refusal(error: InvariantError) -> Any:
    """The refusal behind a stall, unless a leak or a wrong count has a part in it."""
    facts = error.facts
    if (refusal := facts.get("refusal")) is None or facts["running"]:
        return None
    sound = facts["used"] == facts["held"] and refusal.needed <= refusal.most
    return refusal if sound and refusal.needed + refusal.reserved > facts["free"] else None


def _drafts_keep_a_load_out(error: InvariantError, scenario: ScenarioData) -> bool:
    """An empty pool has room for a load, but not for the blocks kept back for drafts as well."""
    facts, refusal = error.facts, _refusal(error)
    if not (refusal and refusal.loads) or facts["used"]:
        return False
    return bool(refusal.reserved == facts["kept_for_drafts"] and refusal.needed <= facts["free"])


def _load_reserves_no_window(error: InvariantError, scenario: ScenarioData) -> bool:
    """Other loads have left a request its reservation, from which null blocks were subtracted."""
    facts, refusal = error.facts, _refusal(error)
    if not (refusal and refusal.loaded and _fits_alone(error)):
        return False
    uncapped = refusal.reservation + refusal.past_window_cap
    return bool(refusal.reservation <= facts["free"] and refusal.needed <= uncapped)


def _fits_alone(error: InvariantError) -> bool:
    facts, refusal = error.facts, error.facts["refusal"]
    return bool(refusal.needed + refusal.held <= facts["free"] + facts["used"])


def _load_reserves_no_copy(error: InvariantError, scenario: ScenarioData) -> bool:
    """Other loads have taken the one block to which a loaded Mamba state would be copied."""
    refusal = _refusal(error)
    if not (refusal and refusal.loaded and refusal.copies and _fits_alone(error)):
        return False
    return bool(refusal.needed - error.facts["free"] == 1)


def _failed_load_blocks_queue(error: InvariantError, scenario: ScenarioData) -> bool:
    """A request has lost its blocks to a failed load, and still leads those that hold theirs."""
    refusal, holders = _refusal(error), error.facts.get("holders", [])
    if not refusal or refusal.held or len(holders) < 2 or holders[0] != refusal.handle:
        return False
    load = _last_load(error, refusal.handle)
    return bool(load and not load.ok and _fits_alone(error))


def _partial_hit_never_fits(error: InvariantError, scenario: ScenarioData) -> bool:
    """The whole pool is too small for a request only because of the blocks that its hit copies."""
    refusal = _refusal(error)
    if not refusal or error.facts["used"] != refusal.held:
        return False
    return bool(0 < refusal.needed - error.facts["free"] <= refusal.copies)


def _one_token_load_repeats(error: InvariantError, scenario: ScenarioData) -> bool:
    """A loaded prompt of one token is rewound to position 0, and so is looked up again.

    Its next load needs no block. That repeats, or is refused for the request's own reservation.
    """
    refusal = error.facts.get("refusal")
    refused = refusal and refusal.loads and not refusal.needed
    handle = refusal.handle if refusal and refused else error.facts.get("handle")
    return bool(refused or error.facts.get("empty_load")) and any(
        (request.handle, request.source.prompt_len) == (handle, 1)
        for event in error.events
        if isinstance(event, events.Added)
        for request in event.requests
    )


def _mamba_load_overdraws_pool(error: InvariantError, scenario: ScenarioData) -> bool:
    """A row whose Mamba state is loaded in its step takes one block more than was counted.

    The pool runs dry, or falls below its watermark.
    """
    if "mamba" not in scenario.get("model", {}).get("kv_groups", ()):
        return False
    if error.facts.get("sync_load"):
        return bool(error.facts["below_watermark"] == 1)
    if (
        not isinstance(error.__cause__, ValueError)
        or error.facts.get("function") != "get_new_blocks"
    ):
        return False
    *callers, caller, last = (
        frame for frame, _ in traceback.walk_tb(error.__cause__.__traceback__)
    )
    short = last.f_locals["num_blocks"] - last.f_locals["self"].get_num_free_blocks()
    if short != 1 or caller.f_code.co_name != "allocate_new_blocks":
        return False
    return any(
        frame.f_code.co_name == "allocate_slots"
        and frame.f_locals["num_external_computed_tokens"]
        and not frame.f_locals["delay_cache_blocks"]
        # The groups before the last one have got all their blocks.
        and caller.f_locals["self"] is frame.f_locals["self"].coordinator.single_type_managers[-1]
        for frame in callers
    )


def _overtakes(error: InvariantError, scenario: ScenarioData) -> bool:
    """By priority, a load whose prompt does not fit leads loads whose reservations do."""
    facts, refusal = error.facts, _refusal(error)
    if not (refusal and refusal.loaded and _fits_alone(error)):
        return False
    return bool(
        scenario.get("scheduler", {}).get("policy") == "priority"
        and facts["reservations"] - refusal.reservation <= facts["free"] < refusal.reservation
    )


def _mamba_load_overtakes(error: InvariantError, scenario: ScenarioData) -> bool:
    """Admission counted its whole prompt, with one Mamba block too few."""
    facts = error.facts
    return (
        _overtakes(error, scenario)
        and "mamba" in scenario.get("model", {}).get("kv_groups", ())
        and _args(scenario).get("scheduler_reserve_full_isl", True)
        and not facts["refusal"].copies
        and facts["refusal"].needed - facts["free"] == 1
    )


def _urgent_load_overtakes(error: InvariantError, scenario: ScenarioData) -> bool:
    """Admission counted only the blocks that it loads."""
    counts_all = _args(scenario).get("scheduler_reserve_full_isl", True)
    return not counts_all and _overtakes(error, scenario)


def _args(scenario: ScenarioData) -> dict[str, Any]:
    return dict(scenario.get("engine", {}).get("args", {}))


def _drafter(scenario: ScenarioData) -> str:
    return str(_args(scenario).get("speculative_config", {}).get("method", "ngram"))


def _lookahead_outgrows_window(error: InvariantError, scenario: ScenarioData) -> bool:
    """With a window, a request that is alone lacks room for the drafter's slots.

    It is refused, or else it preempts itself again and again.
    """
    groups = scenario.get("model", {}).get("kv_groups", ())
    if _drafter(scenario) == "ngram" or not any(isinstance(group, dict) for group in groups):
        return False
    if refusal := _refusal(error):
        short = refusal.needed - error.facts["free"]
        return bool(error.facts["used"] == refusal.held and 0 < short <= refusal.for_drafter)
    return "snapshot" in error.facts and _preempts_itself_for_the_drafter(error, scenario)


def _preempts_itself_for_the_drafter(error: InvariantError, scenario: ScenarioData) -> bool:
    rows: dict[int, list[Any]] = defaultdict(list)  # by replica
    victims = []
    for event in error.events:
        if hasattr(event, "snapshot"):  # a step, as the checkers record it
            rows[event.replica] += event.rows
            num_blocks = event.plan.tables.num_blocks
        elif isinstance(event, events.Reported):
            victims += [(event.replica, victim) for victim in event.outputs.preempted]
    if len(victims) < 2 or victims[-1] != victims[-2]:
        return False
    replica, victim = victims[-1]
    if any(row.life.request.handle != victim for row in rows[replica][-10:]):
        return False
    ends = [row for row, after in pairwise(rows[replica]) if after.start < row.computed]
    return bool(ends) and _blocks_after(ends[-1], scenario) > num_blocks


def _blocks_after(row: Any, scenario: ScenarioData) -> int:
    """What a request holds with the largest chunk after `row` and the drafter's slots."""
    limits, pool = scenario.get("scheduler", {}), scenario.get("pool", {})
    size, drafts = pool.get("block_size", 16), scenario["speculative"]["draft_tokens"]
    chunk = max(len(row.tokens) - row.end, 1 + drafts)
    end = row.end + min(chunk, limits.get("max_num_batched_tokens", chunk))
    blocks = blocks_for(end + drafts, size)
    done = row.start if limits.get("steps_in_flight", 1) > 1 else row.computed
    needed = 0
    for group in scenario["model"]["kv_groups"]:
        behind = max(done - group["window"] + 1, 0) // size if isinstance(group, dict) else 0
        needed += 2 + drafts if group == "mamba" else blocks - behind
    return needed


def _mamba_chunk_never_aligns(error: InvariantError, scenario: ScenarioData) -> bool:
    """The drafter's slot leaves a chunk one token short of a block, and it is cut to nothing."""
    size = scenario.get("pool", {}).get("block_size", 16)
    return bool(
        error.facts.get("cut_to_nothing") == size - 1
        and "refusal" not in error.facts
        and _drafter(scenario) == "draft_model"
        and scenario.get("scheduler", {}).get("max_num_batched_tokens") == size
    )


def _threshold_cuts_padding(error: InvariantError, scenario: ScenarioData) -> bool:
    """The assertion on a padded row's size fails, and the row has the threshold's size."""
    if not isinstance(error.__cause__, AssertionError):
        return False
    trace = error.__cause__.__traceback__
    if traceback.extract_tb(trace)[-1].line != "assert num_new_tokens == 1 + self.num_spec_tokens":
        return False
    *_, (frame, _) = traceback.walk_tb(trace)
    state = frame.f_locals
    threshold = state.get("long_prefill_token_threshold")
    return bool(state["num_new_tokens"] == threshold <= state["self"].num_spec_tokens)


KNOWN = [
    KnownFinding(name, _VERSIONS, invariants, explains)
    for name, invariants, explains in [
        ("window_after_whole_load", ["kv_matches_tokens"], _window_after_whole_load),
        ("load_reserves_no_window", ["makes_progress"], _load_reserves_no_window),
        ("load_reserves_no_copy", ["makes_progress"], _load_reserves_no_copy),
        ("withdrawn_victim", _WRONG_KV, _withdrawn_victim),
        ("chained_copies", ["kv_matches_tokens"], _chained_copies),
        ("drafts_keep_a_load_out", ["makes_progress"], _drafts_keep_a_load_out),
        ("failed_load_blocks_queue", ["makes_progress"], _failed_load_blocks_queue),
        ("partial_hit_never_fits", ["makes_progress"], _partial_hit_never_fits),
        ("one_token_load_repeats", ["makes_progress"], _one_token_load_repeats),
        ("mamba_load_overdraws_pool", _OVERDRAWN, _mamba_load_overdraws_pool),
        ("mamba_load_overtakes", ["makes_progress"], _mamba_load_overtakes),
        ("urgent_load_overtakes", ["makes_progress"], _urgent_load_overtakes),
        ("lookahead_outgrows_window", ["makes_progress"], _lookahead_outgrows_window),
        ("mamba_chunk_never_aligns", ["makes_progress"], _mamba_chunk_never_aligns),
        ("threshold_cuts_padding", ["no_crash"], _threshold_cuts_padding),
    ]
]
