"""Who had the blocks when SGLang ran out of them. Its own messages do not say."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from sglang.srt.managers.schedule_batch import ScheduleBatch

from testbed.adapters.sglang.findings import LOCK_NOT_CHARGED, OUT_OF_MEMORY, Overdraft, Shortage
from testbed.adapters.sglang.inspection import Inspector
from testbed.adapters.sglang.pages import Pages
from testbed.core.pool import blocks_for


class Shortages:
    def __init__(self, scheduler: Any, pages: Pages, inspector: Inspector, drafts: int) -> None:
        self._sglang, self._pages, self._inspector = scheduler, pages, inspector
        self._ahead = 2 * (drafts + 1) if drafts else 1  # the tokens that a decode allocates for
        self.by_rid: dict[str, list[Shortage]] = {}  # one for each pool, until it is reported

    @contextmanager
    def watch_prefill(self, running: ScheduleBatch) -> Iterator[None]:
        """Around its admission, and its allocation for those admitted."""
        queued = list(self._sglang.waiting_queue)
        may_load = queued and self._pages.by_pool[1] and self._sglang.enable_hierarchical_cache
        before = self._inspector.spare_blocks() if may_load else set()
        try:
            yield
        except RuntimeError as error:
            admitted = [native for native in queued if native not in self._sglang.waiting_queue]
            no_room = "out of memory" in str(error).lower()
            if no_room and self._overdraft(admitted, before).is_from_loads:
                error.add_note(LOCK_NOT_CHARGED)
            raise

    @contextmanager
    def watch_decode(self, batch: ScheduleBatch) -> Iterator[None]:
        """Around its preparation of a decode, since an abort frees the request's blocks."""
        before = {native: self._holds_and_needs(native) for native in batch.reqs}
        yield
        for native, (held, needed) in before.items():
            if OUT_OF_MEMORY in getattr(native.to_finish, "message", ""):
                self.by_rid[native.rid] = list(self._shortages(held, needed))

    def _overdraft(self, admitted: list[Any], spare_before: set[int]) -> Overdraft:
        size, pool = self._pages.size, self._pages.pools()[1]
        spare, holders = self._inspector.spare_blocks(), self._inspector.holders()
        tree, others = self._sglang.tree_cache, [n for n in holders if n not in admitted]
        known = spare | self._held_by(others) | self._locked_by(tree.ongoing_write_through.values())
        behind_loads, loaded = set(), 0
        for native in admitted:
            anchor = (native.prefix_len - native.host_loaded_length) // size
            for table in self._path_to(native.last_node):
                known.update(table)
                behind_loads.update(table[anchor:])
            if native.host_loaded_length:
                loaded += sum(native.window_host_hit_lengths.values()) // size
        known |= self._locked_by(tree.ongoing_load_back.values())
        return Overdraft(
            needed=sum(
                blocks_for(native.extend_end, size) - blocks_for(native.prefix_len, size)
                for native in holders
                if native in admitted or native.extend_end > native.kv.kv_allocated_len
            ),
            spare=len(spare & pool),
            uncharged=len((spare_before - spare) & behind_loads & pool) - loaded,
            lost=len(pool - known),
        )

    def _holds_and_needs(self, native: Any) -> tuple[list[list[int]], int]:
        kv, size = native.kv, self._pages.size
        needed = blocks_for(kv.kv_committed_len + self._ahead, size)
        needed -= blocks_for(kv.kv_allocated_len, size)
        return self._pages.tables(kv.req_pool_idx, kv.kv_allocated_len), needed

    def _shortages(self, tables: list[list[int]], needed: int) -> Iterator[Shortage]:
        """The other decodes are retracted by now, as they were when it gave up."""
        sglang, pages, tree = self._sglang, self._pages, self._sglang.tree_cache
        own = {block for table in tables for block in table}
        spare = self._inspector.spare_blocks()
        chunk = self._held_by(sglang.chunked_reqs) - spare - own
        stores = self._locked_by(tree.ongoing_write_through.values()) - spare - own
        known = own | spare | stores | self._locked_by(tree.ongoing_load_back.values())
        known |= self._held_by(self._inspector.holders())
        for windowed, pool in enumerate(pages.pools()):
            if pool:
                yield Shortage(
                    needed=needed,
                    spare=len((spare - own) & pool),
                    stores=len((stores - chunk) & pool),
                    chunk=len(chunk & pool),
                    chunk_limit=self._inspector.chunk_limit() if windowed else len(pool),
                    lost=len(pool - known),
                )

    def _held_by(self, natives: Iterable[Any]) -> set[int]:
        tables = (self._pages.tables(n.kv.req_pool_idx, n.kv.kv_allocated_len) for n in natives)
        return {block for groups in tables for table in groups for block in table}

    def _locked_by(self, copies: Iterable[Any]) -> set[int]:
        """A copy locks the path from the root to its node."""
        paths = (self._path_to(copy.node_id) for copy in copies)
        return {block for groups in paths for table in groups for block in table}

    def _path_to(self, node: Any) -> list[list[int]]:
        core, pages = self._sglang.tree_cache.tree_core, self._pages
        slots = core.collect_full_device_indices(node, core.root_node_handle()).tolist()
        return [pages.blocks(slots[:: pages.size], group) for group in pages.groups]
