"""Reads SGLang's queues, tables and radix tree for the checkers, and changes nothing.

It asks the tree only what both of its cores answer, the one in Rust and the one in Python.
"""

from array import array
from collections import Counter
from collections.abc import Container, Iterator, Mapping, Sequence
from typing import Any

from sglang.srt.mem_cache.radix_cache import RadixKey

from testbed.adapters.sglang.calls import Calls, native_salt
from testbed.adapters.sglang.findings import Stall
from testbed.adapters.sglang.pages import Pages
from testbed.core.errors import InvariantError
from testbed.core.plan import FAILED
from testbed.core.pool import blocks_for
from testbed.core.scheduler import CachedBlock, SchedulerSnapshot
from testbed.core.step import NULL_BLOCK


def radix_key(tokens: "array[int]", salt: str | None) -> RadixKey:
    return RadixKey(tokens, cache_salt=native_salt(salt))


class Inspector:
    def __init__(self, scheduler: Any, pages: Pages) -> None:
        self._sglang, self._pages = scheduler, pages
        self._core = scheduler.tree_cache.tree_core
        self._all_blocks = list(range(pages.count))
        self._watched: dict[Any, str | None] = {}  # requests that may be in the tree: their salts
        self._named: tuple[object, dict[int, CachedBlock]] = None, {}

    def watch(self, native: Any, salt: str | None) -> None:
        self._watched[native] = salt

    def snapshot(self, idle: bool, loading: Container[int]) -> SchedulerSnapshot:
        """The tree takes a block when its load is queued, so those `loading` get no name yet."""
        cached = self._tree_blocks(unlocked=False)
        unlocked = self._tree_blocks(unlocked=True) if cached else []
        tables = {int(native.rid): self._tables(native, unlocked) for native in self.holders()}
        free = self._pages.free_list()
        self._check_owners(tables, cached, unlocked, free)
        unread = [m.rid for m in self._sglang.inbox if hasattr(m, "input_ids")]
        return SchedulerSnapshot(
            waiting=[int(rid) for rid in [r.rid for r in self._sglang.waiting_queue] + unread],
            running=list(tables),
            tables=tables,
            free=[*free, *unlocked],
            cached=self._names([block for block in cached if block not in loading]),
            leftovers=list(self._leftovers()) if idle else [],
        )

    def holders(self) -> list[Any]:
        lists = self._sglang.request_lists().values()
        return [native for held in lists for native in held if native.kv.holds_kv]

    def spare_blocks(self) -> set[int]:
        return {*self._tree_blocks(unlocked=True), *self._pages.free_list()}

    def chunk_limit(self) -> int:
        """In blocks of the window pool: a chunk, the one in flight before it, and their window."""
        window, size = self._sglang.sliding_window_size or 0, self._pages.size
        return blocks_for(2 * self._sglang.chunked_prefill_size + window, size) + 1

    def stall(self, calls: Calls) -> InvariantError:
        """No step is in flight and none is launched, so the first in line will wait for ever."""
        chunked, (used, cached, free) = self._sglang.chunked_req, self._pages.usage()
        first = chunked or next(iter(self._sglang.waiting_queue), None)
        if first is None:
            name = next(iter(calls.values())).request.source.id
            return InvariantError("makes_progress", "SGLang is idle, and has not ended it", name)
        state = f"stays at token {first.prefix_len} of its prefill" if chunked else "waits"
        detail = (
            f"SGLang launches no step, and the request {state}: {used} blocks are used, "
            f"{cached} cached and {free} free"
        )
        name = calls.open(first.rid).request.source.id
        return InvariantError("makes_progress", detail, name, stall=self._stall_of(first))

    def _stall_of(self, first: Any) -> Stall:
        pages, chunked = self._pages, first is self._sglang.chunked_req
        unlocked = self._tree_blocks(unlocked=True)
        own = {b for table in self._tables(first, unlocked) for b in table} if chunked else set()
        spare = self.spare_blocks()
        return Stall(
            chunked=chunked,
            tokens=first.seqlen,
            prefix=first.prefix_len,
            on_host=0 if chunked else first.host_hit_length,
            to_generate=first.sampling_params.max_new_tokens - len(first.output_ids),
            ignore_eos=first.sampling_params.ignore_eos,
            held_by_others=len(set(range(pages.count)) - spare - own) * pages.size,
            page=pages.size,
            chunk=self._sglang.chunked_prefill_size,
            full_pool=pages.by_pool[0] * pages.size,
            window=self._sglang.sliding_window_size or 0,
            window_pool=pages.by_pool[1] * pages.size,
            window_free=sum(block >= pages.by_pool[0] for block in spare) * pages.size,
            window_hit=0 if chunked else self._window_hit(first),
            chunk_limit=self.chunk_limit() * pages.size,
        )

    def _window_hit(self, waiting: Any) -> int:
        """Admission locks whole nodes of the tree, so this takes the same lock for a moment."""
        tree, pages = self._sglang.tree_cache, self._pages
        if waiting.last_node is None or not pages.by_pool[1]:
            return 0
        before = set(self._tree_blocks(unlocked=True))
        lock = tree.lock(waiting.last_node)
        locked = before.difference(self._tree_blocks(unlocked=True))
        tree.unlock(lock)
        on_host = blocks_for(max(waiting.window_host_hit_lengths.values(), default=0), pages.size)
        return (sum(block >= pages.by_pool[0] for block in locked) + on_host) * pages.size

    def _tree_blocks(self, unlocked: bool) -> list[int]:
        blocks = []
        for group in self._pages.groups:
            walk = self._core.walk_for_kv_canary(unlocked, bool(group.window))
            firsts = walk.slot_indices.tolist()[:: self._pages.size]
            blocks += self._pages.blocks(firsts, group)
        return blocks

    def _tables(self, native: Any, unlocked: Sequence[int]) -> list[list[int]]:
        """A window's cached blocks stay in a table once the request has let go of them."""
        row, end, size = native.kv.req_pool_idx, native.kv.kv_allocated_len, self._pages.size
        slots = self._pages.slots(row, 0, end)
        firsts = slots[::size]
        paged = [slot for at in firsts for slot in range(at - at % size, at - at % size + size)]
        if slots != paged[:end]:
            raise InvariantError("plan_is_valid", "a request's token slots do not form pages")
        tables = []
        for group in self._pages.groups:
            blocks = self._pages.blocks(firsts, group)
            if group.window:
                blocks = [NULL_BLOCK if block in unlocked else block for block in blocks]
            tables.append(blocks)
        return tables

    def _check_owners(
        self,
        tables: Mapping[int, Sequence[Sequence[int]]],
        cached: Sequence[int],
        unlocked: Sequence[int],
        free: Sequence[int],
    ) -> None:
        """SGLang has no refcounts. A block is free, the tree's or one request's, and the tree
        locks just those of its blocks that are in a table."""
        in_tree = set(cached)
        held = [b for owned in tables.values() for table in owned for b in table if b != NULL_BLOCK]
        owned = [*free, *cached, *(block for block in held if block not in in_tree)]
        if sorted(owned) != self._all_blocks:
            owners = Counter(owned)
            owners.subtract(self._all_blocks)
            block = min(block for block in owners if owners[block])
            places = {"free": free, "in the radix tree": cached, "in tables": held}
            detail = ", ".join(f"{place} {places[place].count(block)} times" for place in places)
            raise InvariantError("blocks_add_up", f"the block is {detail}", block=block)
        locked = in_tree.difference(unlocked)
        wrong = locked ^ in_tree.intersection(held)
        if self._sglang.enable_hierarchical_cache and self._sglang.tree_cache.transfers_in_flight():
            wrong -= locked  # a copy locks its path too
        for block in sorted(wrong):
            state = "locked, and in no table" if block in locked else "in a table, and not locked"
            raise InvariantError("refcounts", f"the block is {state}", block=block)
        counted = self._pages.usage()[1]
        if counted != len(unlocked):
            detail = f"the tree counts {counted} blocks as evictable, and has {len(unlocked)}"
            raise InvariantError("blocks_add_up", detail)

    def _names(self, cached: Sequence[int]) -> dict[int, CachedBlock]:
        """What each block would be served as, to any request that has run."""
        if self._named[0] != cached:
            self._named = cached, dict(self._served(set(cached)))
        return self._named[1]

    def _served(self, cached: set[int]) -> Iterator[tuple[int, CachedBlock]]:
        size, root = self._pages.size, self._core.root_node_handle()
        for native, salt in list(self._watched.items()):
            tokens = native.origin_input_ids + native.output_ids
            if tokens[-1] == FAILED:  # no prompt can have that token
                tokens.pop()
            length, node, _ = self._core.match_full_device_prefix(radix_key(tokens, salt))
            if not length:
                if native.finished():
                    del self._watched[native]
                continue
            firsts = self._core.collect_full_device_indices(node, root).tolist()[:length:size]
            for number, group in enumerate(self._pages.groups):
                for place, block in enumerate(self._pages.blocks(firsts, group)):
                    if block in cached:
                        yield block, CachedBlock(number, salt, tokens[: (place + 1) * size])

    def _leftovers(self) -> Iterator[str]:
        yield from (kind.value for kind, held in self._sglang.request_lists().items() if held)
        rows = self._sglang.req_to_token_pool
        if rows.available_size() != rows.size:
            yield "req_to_token_pool"
        if self._sglang._pending_chunked_abort_req is not None:
            yield "_pending_chunked_abort_req"
