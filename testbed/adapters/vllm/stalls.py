"""Explains why vLLM schedules nothing although requests wait and no transfer is under way."""

import sys
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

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
    past_window_cap: bool  # a window's table, with its null blocks, would pass the admission cap
    partial_hit: bool  # its hit or its load ends inside a block, which it would copy
    held: int  # the blocks that it has already
    needed: int
    reserved: int  # kept back for others and for drafts
    for_drafter: int  # of those needed, the blocks that only the drafter's slots take


def stall(scheduler: Any, source: Path) -> InvariantError:
    """Schedules once more under a tracer. The run ends here, so that step is never executed."""
    refusals: list[Refusal] = []

    def trace(frame: FrameType, event: str, result: object) -> Any:
        if event == "return" and result is None:
            refusals.append(_refusal(frame, source))
        return trace if frame.f_code.co_name == "allocate_slots" else None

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
    facts: dict[str, Any] = {
        "free": free,
        "used": scheduler.kv_cache_config.num_blocks - 1 - free,
        "holders": [int(request.request_id) for request in scheduler.kv_holding_waiting],
        "running": len(scheduler.running),
        "kept_for_drafts": scheduler._spec_decode_step_blocks,
    }
    if refusals:
        last = refusals[-1]
        detail += (
            f". {last.file}:{last.line} refuses {last.needed} blocks to one that is {last.status}"
            + f", as it keeps {last.reserved} back" * bool(last.reserved)
        )
        facts |= {"refusal": last, "file": last.file, "line": last.line}
    return InvariantError("makes_progress", detail, **facts)


def _refusal(frame: FrameType, source: Path) -> Refusal:
    variables = frame.f_locals
    request, name = variables["request"], variables["request"].request_id
    coordinator, lookahead = variables["self"].coordinator, variables["num_lookahead_tokens"]
    managers, size = coordinator.single_type_managers, coordinator.scheduler_block_size
    hit = variables["num_new_computed_tokens"]
    end = request.num_computed_tokens + variables["num_new_tokens"]
    caps = [manager.max_admission_blocks_per_request for manager in managers]
    return Refusal(
        Path(frame.f_code.co_filename).relative_to(source.parent).as_posix(),
        frame.f_lineno,
        int(name),
        request.status.name,
        bool(variables.get("delay_cache_blocks")),
        request.num_computed_tokens > 0 and request.status.name != "RUNNING",
        any(end + lookahead > cap * size for cap in caps if cap),
        hit % size > 0 or any(name in manager._partial_hit_reqs for manager in managers),
        sum(not block.is_null for each in managers for block in each.req_to_blocks.get(name, ())),
        variables.get("required_blocks", 0),
        variables.get("reserved_blocks", 0),
        len(managers) * (blocks_for(hit + end + lookahead, size) - blocks_for(hit + end, size)),
    )
