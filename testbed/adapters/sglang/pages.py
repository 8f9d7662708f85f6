"""SGLang's token slots, as our blocks.

Page 0 of each of its pools is padding, and becomes the null block. Our numbers run through the
full-attention pool, and then through the window's.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from testbed.adapters.sglang.settings import Settings
from testbed.core.step import NULL_BLOCK, KVGroup

Numbers = NDArray[np.int64]


class Pages:
    def __init__(self, scheduler: Any, settings: Settings, groups: tuple[KVGroup, ...]) -> None:
        self.size: int = scheduler.page_size
        self.groups, self.by_pool, self.count = groups, settings.pages, sum(settings.pages)
        self._allocator, self._tree = scheduler.token_to_kv_pool_allocator, scheduler.tree_cache
        self._requests = scheduler.req_to_token_pool

    def slots(self, row: int, end: int) -> Numbers:
        """Those of a request's first `end` tokens, in the full-attention pool."""
        return self._requests.req_to_token.numpy()[row, :end]

    def in_group(self, slots: Numbers, group: KVGroup) -> Numbers:
        return self._allocator.full_to_swa_index_mapping.numpy()[slots] if group.window else slots

    def blocks(self, slots: Numbers, group: KVGroup) -> Numbers:
        """The block of each of the full-attention pool's `slots`, in a group."""
        return self.numbered(self.in_group(slots, group) // self.size, group)

    def tables(self, row: int, end: int) -> list[Numbers]:
        firsts = self.slots(row, end)[:: self.size]
        return [self.blocks(firsts, group) for group in self.groups]

    def free_list(self) -> list[int]:
        return [
            block
            for group in self.groups
            for block in self.numbered(
                self._pool(group).get_all_free_pages().numpy(), group
            ).tolist()
        ]

    def usage(self) -> tuple[int, int, int]:
        """The blocks that are used, cached but unused, and free, by SGLang's own counts."""
        free = sum(self._pool(group).available_size() for group in self.groups) // self.size
        cached = self._tree.full_evictable_size()
        cached += sum(map(self._tree.window_evictable_size, self._allocator.window_pool_names()))
        return self.count - free - cached // self.size, cached // self.size, free

    def _pool(self, group: KVGroup) -> Any:
        if len(self.groups) == 1:
            return self._allocator
        return (
            self._allocator.swa_attn_allocator
            if group.window
            else self._allocator.full_attn_allocator
        )

    def numbered(self, pages: Numbers, group: KVGroup) -> Numbers:
        return (
            np.where(pages > 0, pages - 1 + self.by_pool[0], NULL_BLOCK)
            if group.window
            else pages - 1
        )
