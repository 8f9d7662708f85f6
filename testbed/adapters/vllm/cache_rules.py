"""Faults of vLLM's KV manager that change no token here: lost hits, and wrong zeroing."""

from typing import Any

from vllm.v1.core.sched.output import NewRequestData, SchedulerOutput
from vllm.v1.request import Request

from testbed.adapters.vllm.groups import Groups
from testbed.core.errors import InvariantError
from testbed.core.pool import blocks_for


class CacheRules:
    """What is evicted is the engine's to choose, so these go by what its cache holds."""

    def __init__(self, scheduler: Any, config: Any, groups: Groups) -> None:
        self._scheduler, self._groups = scheduler, groups
        self._pool = scheduler.kv_cache_manager.block_pool
        self._size = config.cache_config.block_size
        self._caching = config.cache_config.enable_prefix_caching
        self._lookahead = config.num_hash_lookahead_tokens
        managers = scheduler.kv_cache_manager.coordinator.single_type_managers
        self._tables = [managers[group].req_to_blocks for group in groups.attention]

    def check(self, scheduled: SchedulerOutput) -> None:
        if self._groups.mamba:
            self._check_new_blocks_are_zeroed(scheduled)
            self._check_no_kv_is_zeroed(scheduled)
        if not self._caching:
            return
        for request in self._scheduler.running:
            self._check_keys(request)
        # A load follows an earlier lookup, and a Mamba state may be cached and not yet usable.
        if not (self._scheduler.connector or self._groups.mamba):
            self._check_hits(scheduled.scheduled_new_reqs)

    def _check_keys(self, request: Request) -> None:
        computed = request.num_computed_tokens - request.num_in_flight_tokens
        place = min(computed, request.num_tokens - 1 - self._lookahead) // self._size - 1
        for tables, window in zip(self._tables, self._groups.windows, strict=True):
            table = tables.get(request.request_id, ())
            if not window and 0 <= place < len(table) and table[place].block_hash is None:
                detail = f"it is full, with the KV up to position {computed - 1}, and has no key"
                raise InvariantError("cache_is_used", detail, block=table[place].block_id - 1)

    def _check_hits(self, rows: list[NewRequestData]) -> None:
        # These may have got their keys after a lookup.
        written = {
            block
            for row in rows
            for table in row.block_ids
            for block in table[row.num_computed_tokens // self._size :]
        }
        for row in rows:
            request = self._scheduler.requests[row.req_id]
            most = min((request.num_tokens - 1) // self._size, len(request.block_hashes))
            for blocks in range(most, row.num_computed_tokens // self._size, -1):
                if self._is_cached(request, blocks, written):
                    hit, cached = row.num_computed_tokens, blocks * self._size
                    detail = f"a row hits {hit} tokens, and the cache has {cached} of them"
                    raise InvariantError("cache_is_used", detail)

    def _is_cached(self, request: Request, blocks: int, written: set[int]) -> bool:
        for group, window in zip(self._groups.attention, self._groups.windows, strict=True):
            # vLLM wants the last block even of a window of one token, which reads none.
            first = max(blocks - blocks_for(window - 1 or 1, self._size), 0) if window else 0
            for place in reversed(range(first, blocks)):
                found = self._pool.get_cached_block(request.block_hashes[place], [group])
                if not found or found[0].block_id in written:
                    return False
        return True

    def _check_new_blocks_are_zeroed(self, scheduled: SchedulerOutput) -> None:
        """A block that held a Mamba state may hold NaNs, which attention's mask does not hide."""
        given = [
            row.block_ids[group][blocks_for(row.num_computed_tokens, self._size) :]
            for row in scheduled.scheduled_new_reqs
            for group in self._groups.attention
        ]
        for blocks in filter(None, scheduled.scheduled_cached_reqs.new_block_ids):
            given += [blocks[group] for group in self._groups.attention]
        for block in set().union(*given).difference(scheduled.new_block_ids_to_zero or ()):
            detail = "attention gets this block, which may hold a Mamba state, without zeroing"
            raise InvariantError("kv_matches_tokens", detail, block=block - 1)

    def _check_no_kv_is_zeroed(self, scheduled: SchedulerOutput) -> None:
        """Zeroing comes before a step's copies and its own loads, and races with other loads."""
        zeroed = set(scheduled.new_block_ids_to_zero or ())
        zeroed -= {target for _, target in scheduled.kv_cache_block_copies or ()}
        new = {row.req_id for row in scheduled.scheduled_new_reqs}
        for name in self._scheduler.requests.keys() - new if zeroed else ():
            computed = self._scheduler.requests[name].num_computed_tokens
            computed -= scheduled.num_scheduled_tokens.get(name, 0)
            for tables in self._tables:
                for block in tables.get(name, [])[: blocks_for(computed, self._size)]:
                    if block.block_id in zeroed and block.ref_cnt == 1:  # else a row writes it now
                        detail = "a step zeroes this block, which holds KV or is being loaded"
                        raise InvariantError("kv_matches_tokens", detail, block=block.block_id - 1)
