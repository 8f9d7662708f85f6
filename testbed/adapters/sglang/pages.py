"""SGLang's token slots, as our blocks.

Page 0 of each of its pools is padding, and becomes the null block. Our numbers run through the
full-attention pool, and then through the window's.
"""

from typing import Any

from testbed.adapters.sglang.settings import Settings
from testbed.core.step import NULL_BLOCK, KVGroup


class Pages:
    def __init__(self, scheduler: Any, settings: Settings, groups: tuple[KVGroup, ...]) -> None:
        self.size: int = scheduler.page_size
        self.groups, self.by_pool, self.count = groups, settings.pages, sum(settings.pages)
        self._allocator, self._tree = scheduler.token_to_kv_pool_allocator, scheduler.tree_cache
        self._table = scheduler.req_to_token_pool.req_to_token.numpy()
        self._pools = [self._allocator]
        if len(groups) > 1:
            full, window = self._allocator.full_attn_allocator, self._allocator.swa_attn_allocator
            self._pools = [window if group.window else full for group in groups]

    def slots(self, row: int, start: int, end: int, step: int = 1) -> list[int]:
        """Those of a request's tokens, in the full-attention pool."""
        return self._table[row, start:end:step].tolist()

    def blocks(self, slots: list[int], group: KVGroup) -> list[int]:
        """The block of each of the full-attention pool's `slots`, in a group."""
        if group.window:
            slots = self._allocator.full_to_swa_index_mapping.numpy()[slots].tolist()
        return self.numbered(slots, group, self.size)

    def numbered(self, places: list[int], group: KVGroup, per_page: int) -> list[int]:
        """The blocks of slots or pages of a group's own pool."""
        before = self.by_pool[0] - 1 if group.window else -1
        return [at // per_page + before if at >= per_page else NULL_BLOCK for at in places]

    def tables(self, row: int, end: int) -> list[list[int]]:
        firsts = self.slots(row, 0, end, self.size)
        return [self.blocks(firsts, group) for group in self.groups]

    def pools(self) -> tuple[set[int], set[int]]:
        """The blocks of the full-attention pool, and those of the window's."""
        return set(range(self.by_pool[0])), set(range(self.by_pool[0], self.count))

    def free_list(self) -> list[int]:
        blocks = []
        for group, pool in zip(self.groups, self._pools, strict=True):
            blocks += self.numbered(pool.get_all_free_pages().tolist(), group, 1)
        return blocks

    def usage(self) -> tuple[int, int, int]:
        """The blocks that are used, cached but unused, and free, by SGLang's own counts."""
        free = sum(pool.available_size() for pool in self._pools) // self.size
        cached = self._tree.full_evictable_size()
        cached += sum(map(self._tree.window_evictable_size, self._allocator.window_pool_names()))
        return self.count - free - cached // self.size, cached // self.size, free
