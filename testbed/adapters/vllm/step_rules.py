"""What vLLM's options and its GPU worker demand of a step, beyond what any engine must do."""

from itertools import pairwise
from typing import Any

from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.request import Request, RequestStatus

from testbed.adapters.vllm.cache_rules import CacheRules
from testbed.adapters.vllm.connectors import tier_loads
from testbed.adapters.vllm.executor import Step
from testbed.adapters.vllm.groups import Groups
from testbed.adapters.vllm.victims import UnwrittenKeys
from testbed.core.errors import InvariantError
from testbed.core.pool import blocks_for


class StepRules:
    """It takes each limit from vLLM's configuration, and never from the scheduler's own copy."""

    def __init__(self, scheduler: Any, config: Any, groups: Groups) -> None:
        self._scheduler, self._options = scheduler, config.scheduler_config
        self._longest = config.model_config.max_model_len
        self._block_size = config.cache_config.block_size
        self._lookahead = config.num_lookahead_tokens
        drafter = config.speculative_config
        self._drafter_tokens = drafter.max_num_new_slots_for_drafting if drafter else 0
        managers = scheduler.kv_cache_manager.coordinator.single_type_managers
        self._tables = [managers[group].req_to_blocks for group in groups.attention]
        self._windows, self._cache = groups.windows, CacheRules(scheduler, config, groups)
        self._loading: set[Request] = set()
        self._unwritten = UnwrittenKeys(scheduler)

    def check(self, step: Step) -> None:
        """Called as the scheduler returns, so its requests have already counted this step."""
        scheduled = step.scheduled
        if scheduled.num_scheduled_tokens:
            self._check_size(scheduled)
        for name, count in scheduled.num_scheduled_tokens.items():
            if (request := self._scheduler.requests.get(name)) is not None:
                self._check_chunk(request, count, len(scheduled.num_scheduled_tokens))
                self._check_tables(request)
        for name, drafts in scheduled.scheduled_spec_decode_tokens.items():
            if (count := scheduled.num_scheduled_tokens.get(name, 0)) != len(drafts) + 1:
                detail = f"a row of {count} tokens has {len(drafts)} drafts, so it is no decode"
                raise InvariantError("row_fits_tokens", detail)
        if scheduled.kv_cache_block_copies:
            self._check_copies(scheduled)
        if self._options.policy == "priority":
            self._check_priorities(scheduled)
            step.unwritten = self._unwritten.after(scheduled)
        if self._scheduler.connector:
            self._check_loads()
        self._cache.check(scheduled)

    def _check_size(self, scheduled: SchedulerOutput) -> None:
        options, counts = self._options, scheduled.num_scheduled_tokens
        tokens = sum(counts.values())
        used = {
            "max_num_scheduled_tokens": tokens,
            "max_num_batched_tokens": tokens + len(counts) * self._drafter_tokens,
            "max_num_active_seqs": len(self._scheduler.running),
        }
        for option, amount in used.items():
            if amount > (limit := getattr(options, option) or amount):
                raise _over_limit(f"the step takes {amount}, and {option} is {limit}")
        if (total := scheduled.total_num_scheduled_tokens) != tokens:
            raise _over_limit(f"the step has {tokens} tokens, and gives their total as {total}")
        if options.watermark and scheduled.scheduled_new_reqs and len(self._scheduler.running) > 1:
            pool = self._scheduler.kv_cache_manager.block_pool
            free, least = pool.get_num_free_blocks(), int(options.watermark * len(pool.blocks))
            if free < least:
                raise _over_limit(
                    f"an admission leaves {free} blocks, and the watermark is {least}",
                    below_watermark=least - free,
                    sync_load=_last_row_loads(scheduled),
                )

    def _check_loads(self) -> None:
        before, queue = self._loading, self._scheduler.kv_holding_waiting
        self._loading = {r for r in queue if r.status == RequestStatus.WAITING_FOR_REMOTE_KVS}
        for option, loads in [
            ("max_num_inflight_kv_loads", len(self._loading)),
            ("max_async_kv_loads_per_step", len(self._loading - before)),
        ]:
            if loads > (limit := getattr(self._options, option) or loads):
                raise _over_limit(f"there are {loads} loads, and {option} is {limit}")

    def _check_chunk(self, request: Request, count: int, rows: int) -> None:
        options, end = self._options, request.num_computed_tokens
        if end > self._longest:
            raise _over_limit(f"a row ends at {end}, and max_model_len is {self._longest}")
        chunked, threshold = options.enable_chunked_prefill, options.long_prefill_token_threshold
        if not chunked and end < request.num_prompt_tokens:
            raise _over_limit("a prompt is cut, and enable_chunked_prefill is off")
        applies = chunked and rows > 1 and not options.long_prefill_token_threshold_adaptive
        if applies and 0 < threshold < count:
            raise _over_limit(f"a row has {count} tokens, and the prefill threshold is {threshold}")

    def _check_tables(self, request: Request) -> None:
        size, end = self._block_size, request.num_computed_tokens
        needed = blocks_for(min(end + self._lookahead, self._longest), size)
        for tables, window in zip(self._tables, self._windows, strict=True):
            table = tables.get(request.request_id, ())
            if self._lookahead and len(table) < needed:
                detail = f"the drafter writes {self._lookahead} slots from {end} on, past the table"
                raise InvariantError("steps_write_own_blocks", detail)
            if len(table) > blocks_for(self._longest, size):
                raise _over_limit(f"a table has {len(table)} blocks, more than the worker's holds")
            # A drafter reads further back, and the steps in flight still need their windows.
            unread = end - request.num_in_flight_tokens - window - self._lookahead if window else 0
            for block in table[: max(unread // size, 0)]:
                if not block.is_null:
                    detail = f"a row at position {end} still has this block behind its window"
                    raise InvariantError("no_leaked_blocks", detail, block=block.block_id - 1)

    def _check_copies(self, scheduled: SchedulerOutput) -> None:
        """The worker makes a step's copies all at once, and on CUDA asserts that it can."""
        copies = scheduled.kv_cache_block_copies
        targets = [target for _, target in copies]
        for place, (source, target) in enumerate(copies):
            if source not in targets:
                continue
            admitted = {
                block.block_id: new.req_id
                for new in scheduled.scheduled_new_reqs
                for tables in self._tables
                for block in tables[new.req_id]
            }
            two_rows = len({admitted.get(source), admitted.get(target)} - {None}) == 2
            raise InvariantError(
                "kv_matches_tokens",
                f"a step copies it to block {target - 1}, before another copy has filled it",
                block=source - 1,
                chained_by_admissions=two_rows and source in targets[:place],
            )

    def _check_priorities(self, scheduled: SchedulerOutput) -> None:
        """The order among equals is the scheduler's to choose."""
        scheduler, requests = self._scheduler, self._scheduler.requests
        new = {data.req_id for data in scheduled.scheduled_new_reqs}
        kept = [each.priority for each in scheduler.running if each.request_id not in new]
        for name in scheduled.preempted_req_ids or () if kept else ():
            if name in requests and (victim := requests[name].priority) < max(kept):
                detail = f"priority {victim} was preempted, and {max(kept)} runs on"
                raise InvariantError("preempted_in_order", detail)
        if scheduled.preempted_req_ids and not self._options.async_scheduling:
            self._check_none_is_skipped(scheduled)
        if not new or scheduler.connector or self._options.cache_aware_admission_window:
            return  # loads and cached prefixes go first by design
        admitted = max(requests[name].priority for name in new)
        for request in scheduler.waiting:
            if request.priority < admitted and not request.num_stale_output_tokens:
                detail = f"priority {admitted} was admitted, and {request.priority} waits"
                raise InvariantError("admitted_in_order", detail)

    def _check_none_is_skipped(self, scheduled: SchedulerOutput) -> None:
        """A victim leaves the middle of the list that the scheduler is going through."""
        served = scheduled.num_scheduled_tokens
        for first, second in pairwise(self._scheduler.running):
            skipped = first.request_id not in served and second.request_id in served
            if skipped and not first.is_prefill_chunk:
                detail = "a step that preempts skips a decode, and serves the request after it"
                raise InvariantError("served_in_order", detail)


def _last_row_loads(scheduled: SchedulerOutput) -> bool:
    if not scheduled.has_sync_kv_loads:
        return False
    jobs = tier_loads(scheduled.kv_connector_metadata).values()
    return any(job.req_id == scheduled.scheduled_new_reqs[-1].req_id for job in jobs)


def _over_limit(detail: str, **facts: Any) -> InvariantError:
    return InvariantError("step_within_limits", detail, **facts)
