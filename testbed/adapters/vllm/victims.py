"""Follows the keys that a preempted request leaves on blocks that it never computed."""

from collections.abc import Iterator
from typing import Any

from vllm.v1.core.kv_cache_utils import make_block_hash_with_group_id
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.request import Request


class UnwrittenKeys:
    """Evidence for the finding `withdrawn_victim`, which the KV checks meet only later."""

    def __init__(self, scheduler: Any) -> None:
        self._scheduler, self._pool = scheduler, scheduler.kv_cache_manager.block_pool
        self._computed: dict[Request, int] = {}  # of those that ran after the last step, in order
        self._keys: dict[tuple[bytes, int], range] = {}  # by key and block

    def after(self, scheduled: SchedulerOutput) -> dict[int, range]:
        """The blocks with such a key and their copies, each with the positions that it lacks."""
        cache = self._pool.cached_block_hash_to_block
        self._keys = {entry: lacks for entry, lacks in self._keys.items() if cache.contain(*entry)}
        # A request is given a chunk and then withdrawn only for one that comes after it.
        for request, computed in list(self._computed.items())[:-1]:
            if request.request_id in (scheduled.preempted_req_ids or ()):
                self._keys |= self._left_by(request, min(computed, request.num_tokens - 1))
        self._computed = {each: each.num_computed_tokens for each in self._scheduler.running}
        blocks = {block: lacks for (_, block), lacks in self._keys.items()}
        for source, target in scheduled.kv_cache_block_copies or ():
            if source in blocks:
                blocks[target] = blocks[source]
        return {block - 1: lacks for block, lacks in blocks.items()}

    def _left_by(self, victim: Request, computed: int) -> Iterator[tuple[tuple[bytes, int], range]]:
        cache, size = self._pool.cached_block_hash_to_block, self._scheduler.hash_block_size
        for place in range(computed // size, len(victim.block_hashes)):
            for group in range(len(self._scheduler.kv_cache_config.kv_cache_groups)):
                key = make_block_hash_with_group_id(victim.block_hashes[place], group)
                for block in cache._dup_ids.get(key) or filter(None, [cache._cache.get(key)]):
                    if not self._pool.blocks[block].ref_cnt:
                        yield (key, block), range(computed, (place + 1) * size)
