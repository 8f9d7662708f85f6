"""Explains why vLLM schedules nothing although requests wait and no transfer is under way."""

import sys
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

from vllm.v1.core.single_type_kv_cache_manager import MambaManager
from vllm.v1.request import Request

from testbed.adapters.vllm.inspection import waiting_requests
from testbed.core.errors import InvariantError
from testbed.core.pool import blocks_for


class Refusal(NamedTuple):
    """A call of `allocate_slots` that returned None, as its variables stood."""

    file: str
    line: int
    handle: int
    status: str
    loads: bool  # it asked for the blocks of an asynchronous load
    loaded: bool  # it holds the blocks of one
    past_window_cap: int  # null blocks, in the windows whose tables would pass the admission cap
    copies: int  # the blocks to copy, as its hit or its load ends inside one
    held: int  # the blocks that it has already
    needed: int
    most: int  # that it can need, by our own count
    reservation: int  # what other loads have had to leave for it
    reserved: int  # kept back for others and for drafts
    for_drafter: int  # of those needed, the blocks that only the drafter's slots take


def stall(scheduler: Any, source: Path) -> InvariantError:
    """Schedules once more under a tracer. The run ends here, so that step is never executed."""
    refusals: list[Refusal] = []
    facts: dict[str, Any] = {}

    def trace(frame: FrameType, event: str, result: object) -> Any:
        function = frame.f_code.co_name
        if (event, function, result is None) == ("return", "allocate_slots", True):
            refusals.append(_refusal(frame, scheduler, source))
        elif (event, function) == ("return", "_mamba_block_aligned_split") and result == 0:
            facts["cut_to_nothing"] = frame.f_locals["num_new_tokens"]
        return trace if function in ("allocate_slots", "_mamba_block_aligned_split") else None

    tracer = sys.gettrace()
    sys.settrace(trace)
    try:
        scheduler.schedule()
    finally:
        sys.settrace(tracer)
    requests = [*scheduler.running, *waiting_requests(scheduler)]
    free = scheduler.kv_cache_manager.block_pool.get_num_free_blocks()
    states = "; ".join(
        f"{r.status.name} with {r.num_computed_tokens} of {r.num_tokens} tokens computed"
        for r in requests
    )
    detail = f"vLLM schedules nothing, with no transfer under way and {free} blocks free: {states}"
    managers = scheduler.kv_cache_manager.coordinator.single_type_managers
    facts |= {
        "free": free,
        "used": scheduler.kv_cache_config.num_blocks - 1 - free,
        "held": len(set().union(*(_held(managers, request) for request in requests))),
        "holders": [int(request.request_id) for request in scheduler.kv_holding_waiting],
        "reservations": sum(scheduler._parked_reservations.values()),
        "running": len(scheduler.running),
        "kept_for_drafts": _kept_for_drafts(scheduler, managers),
    }
    if refusals:
        last = refusals[-1]
        detail += (
            f". {last.file}:{last.line} refuses {last.needed} blocks to one that is {last.status}"
            + f", as it keeps {last.reserved} back" * bool(last.reserved)
        )
        facts |= {"refusal": last, "file": last.file, "line": last.line}
    return InvariantError("makes_progress", detail, **facts)


def _held(managers: Any, request: Request) -> set[int]:
    tables = (manager.req_to_blocks.get(request.request_id, ()) for manager in managers)
    return {block.block_id for table in tables for block in table if not block.is_null}


def _kept_for_drafts(scheduler: Any, managers: Any) -> int:
    """One decode's blocks, from the configuration and not from the scheduler's own count."""
    config = scheduler.vllm_config
    if not config.num_speculative_tokens:
        return 0
    tokens = 1 + config.num_speculative_tokens + config.num_lookahead_tokens
    attention = sum(not isinstance(manager, MambaManager) for manager in managers)
    return attention * blocks_for(tokens, config.cache_config.block_size)


def _refusal(frame: FrameType, scheduler: Any, source: Path) -> Refusal:
    variables, config = frame.f_locals, scheduler.vllm_config
    request, name = variables["request"], variables["request"].request_id
    managers, size = (
        variables["self"].coordinator.single_type_managers,
        config.cache_config.block_size,
    )
    hit, lookahead = variables["num_new_computed_tokens"], variables["num_lookahead_tokens"]
    start = request.num_computed_tokens + hit + variables["num_external_computed_tokens"]
    end = start + variables["num_new_tokens"]
    copies = sum(hit % size > 0 or name in manager._partial_hit_reqs for manager in managers)
    held, whole = (
        len(_held(managers, request)),
        blocks_for(max(end, request.num_tokens) + lookahead, size),
    )
    states = 2 + config.num_speculative_tokens
    capped = [
        manager.req_to_blocks.get(name, ())
        for manager in managers
        if blocks_for(end + lookahead, size) > (manager.max_admission_blocks_per_request or whole)
    ]
    return Refusal(
        Path(frame.f_code.co_filename).relative_to(source.parent).as_posix(),
        frame.f_lineno,
        int(name),
        request.status.name,
        loads=bool(variables.get("delay_cache_blocks")),
        loaded=request.num_computed_tokens > 0 and request.status.name != "RUNNING",
        past_window_cap=sum(block.is_null for table in capped for block in table),
        copies=copies,
        held=held,
        needed=variables.get("required_blocks", 0),
        most=sum(states if isinstance(each, MambaManager) else whole for each in managers)
        + copies
        - held,
        reservation=scheduler._parked_reservations.get(request, 0),
        reserved=variables.get("reserved_blocks", 0),
        for_drafter=sum(not isinstance(manager, MambaManager) for manager in managers)
        * (blocks_for(end + lookahead, size) - blocks_for(end, size)),
    )
