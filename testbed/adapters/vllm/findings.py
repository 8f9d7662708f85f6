"""The bugs of vLLM that reports/vllm.md lists, and how to tell each from any other."""

import traceback
from typing import Any

from testbed.core import events
from testbed.core.errors import InvariantError
from testbed.core.fuzzing import KnownFinding, ScenarioData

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
    loaded = any(
        isinstance(event, events.TransferEnded)
        and (event.transfer.handle, event.transfer.end) == (facts["handle"], start + 1)
        for event in error.events
    )
    return at_the_edge and ends_a_block and loaded


def _withdrawn_victim(error: InvariantError, scenario: ScenarioData) -> bool:
    """The slot is one that a victim was given in a step, from which it was then withdrawn."""
    if scenario.get("scheduler", {}).get("policy") != "priority":
        return False
    position, found = error.facts.get("position"), error.facts.get("found")
    if position is None or found not in ("unwritten", "other"):
        return False
    return any(start <= position < end for start, end in _withdrawn_ranges(error.events))


def _withdrawn_ranges(seen: Any) -> list[tuple[int, int]]:
    """For each victim that ran before another request: the tokens that it had yet to compute."""
    rows: dict[int, Any] = {}
    running: dict[int, Any] = {}
    ranges = []
    for event in seen:
        if isinstance(event, events.Reported):
            ranges += [
                (rows[victim].computed, len(rows[victim].tokens))
                for victim in event.outputs.preempted
                if victim in running.get(event.replica, [])[:-1] and victim in rows
            ]
        elif hasattr(event, "snapshot"):  # a step, as the checkers record it
            rows |= {row.life.request.handle: row for row in event.rows}
            running[event.replica] = event.snapshot.running
    return ranges


def _chained_copies(error: InvariantError, scenario: ScenarioData) -> bool:
    """A new row copies an attention block that another new row of its step has yet to copy."""
    return bool(error.facts.get("chained_by_admissions"))


def _drafts_keep_a_load_out(error: InvariantError, scenario: ScenarioData) -> bool:
    """An empty pool has room for a load, but not for the blocks kept back for drafts as well."""
    facts = error.facts
    if (refusal := facts.get("refusal")) is None:
        return False
    only_for_drafts = 0 < refusal.reserved == facts["kept_for_drafts"]
    return (
        refusal.loads and only_for_drafts and not facts["used"] and refusal.needed <= facts["free"]
    )


def _load_reserves_no_window(error: InvariantError, scenario: ScenarioData) -> bool:
    """A loaded request lacks blocks that its reservation left out, as null blocks met the cap."""
    refusal = error.facts.get("refusal")
    return bool(
        refusal and refusal.loaded and refusal.past_window_cap and not error.facts["running"]
    )


def _load_reserves_no_copy(error: InvariantError, scenario: ScenarioData) -> bool:
    """Other loads have taken the one block to which a loaded Mamba state would be copied."""
    facts, refusal = error.facts, error.facts.get("refusal")
    if not (refusal and refusal.loaded and refusal.partial_hit) or facts["running"]:
        return False
    return len(facts["holders"]) > 1 and refusal.needed - facts["free"] == 1


def _failed_load_blocks_queue(error: InvariantError, scenario: ScenarioData) -> bool:
    """A request has lost its blocks to a failed load, and still leads those that hold theirs."""
    refusal, holders = error.facts.get("refusal"), error.facts.get("holders", [])
    if not refusal or refusal.loaded or len(holders) < 2 or holders[0] != refusal.handle:
        return False
    return any(
        isinstance(event, events.TransferEnded)
        and (event.transfer.handle, event.ok) == (refusal.handle, False)
        for event in error.events
    )


def _partial_hit_never_fits(error: InvariantError, scenario: ScenarioData) -> bool:
    """The whole pool is too small for a request only because of the blocks that its hit copies."""
    refusal, groups = error.facts.get("refusal"), scenario.get("model", {}).get("kv_groups", ())
    if not (refusal and refusal.partial_hit) or error.facts["used"] != refusal.held:
        return False
    return 0 < refusal.needed - error.facts["free"] <= len(groups)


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
    frames = [frame for frame, _ in traceback.walk_tb(error.__cause__.__traceback__)]
    return any(
        frame.f_code.co_name == "allocate_slots"
        and frame.f_locals["num_external_computed_tokens"]
        and not frame.f_locals["delay_cache_blocks"]
        for frame in frames
    )


def _mamba_load_overtakes(error: InvariantError, scenario: ScenarioData) -> bool:
    """A load that was admitted with one Mamba block too few leads an earlier load, by priority."""
    facts, refusal = error.facts, error.facts.get("refusal")
    if not (refusal and refusal.loaded) or refusal.partial_hit or facts["running"]:
        return False
    return (
        "mamba" in scenario.get("model", {}).get("kv_groups", ())
        and scenario.get("scheduler", {}).get("policy") == "priority"
        and any(holder < refusal.handle for holder in facts["holders"])
        and refusal.needed - facts["free"] == 1
    )


def _lookahead_outgrows_window(error: InvariantError, scenario: ScenarioData) -> bool:
    """With a window, a request that is alone lacks room for the drafter's slots.

    It is refused at the start, or else it preempts itself again and again.
    """
    drafter = scenario.get("engine", {}).get("args", {}).get("speculative_config", {})
    groups = scenario.get("model", {}).get("kv_groups", ())
    windows = any(isinstance(group, dict) for group in groups)
    if drafter.get("method", "ngram") == "ngram" or not windows:
        return False
    if refusal := error.facts.get("refusal"):
        short = refusal.needed - error.facts["free"]
        return not error.facts["used"] and 0 < short <= refusal.for_drafter
    steps = [event for event in error.events if hasattr(event, "snapshot") and event.rows][-10:]
    reports = [event for event in error.events if isinstance(event, events.Reported)]
    victims = [victim for event in reports for victim in event.outputs.preempted][-2:]
    alone = {row.life.request.handle for step in steps for row in step.rows}
    return len(victims) == 2 and len(alone | set(victims)) == 1


def _mamba_chunk_never_aligns(error: InvariantError, scenario: ScenarioData) -> bool:
    """No blocks were asked for, and the drafter's slot leaves a step one token short of a block."""
    drafter = scenario.get("engine", {}).get("args", {}).get("speculative_config", {})
    budget = scenario.get("scheduler", {}).get("max_num_batched_tokens")
    return (
        "free" in error.facts
        and "refusal" not in error.facts
        and "mamba" in scenario.get("model", {}).get("kv_groups", ())
        and drafter.get("method") == "draft_model"
        and budget == scenario.get("pool", {}).get("block_size", 16)
    )


def _threshold_cuts_padding(error: InvariantError, scenario: ScenarioData) -> bool:
    if not isinstance(error.__cause__, AssertionError):
        return False
    *_, (frame, _) = traceback.walk_tb(error.__cause__.__traceback__)
    state = frame.f_locals
    cut = state.get("num_new_tokens") == state.get("long_prefill_token_threshold")
    return bool(state.get("pad_spec_decode") and cut)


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
        ("lookahead_outgrows_window", ["makes_progress"], _lookahead_outgrows_window),
        ("mamba_chunk_never_aligns", ["makes_progress"], _mamba_chunk_never_aligns),
        ("threshold_cuts_padding", ["no_crash"], _threshold_cuts_padding),
    ]
]
