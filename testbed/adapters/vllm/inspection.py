"""Reads vLLM's scheduler and block pool, for the step log and the checkers. It changes nothing."""

from collections import deque
from collections.abc import Iterator
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.offloading.scheduler import (
    OffloadingConnectorScheduler,
)
from vllm.v1.core.kv_cache_utils import KVCacheBlock, get_block_hash, get_group_id
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.request import Request

from testbed.adapters.vllm.groups import Groups
from testbed.adapters.vllm.mamba import MambaStates, State
from testbed.core.errors import InvariantError
from testbed.core.scheduler import CachedBlock, SchedulerSnapshot
from testbed.core.step import StepPlan

# vLLM empties these as it next schedules, which an idle engine does not do.
_EMPTIED_LATER = ("reset_preempted_req_ids",)
_CONTAINERS = (dict, set, list, deque)


class Usage:
    """vLLM counts only free blocks. This counts the rest without a pass over the whole pool."""

    def __init__(self, scheduler: Any) -> None:
        self._pool = scheduler.kv_cache_manager.block_pool
        self._never_used = 1  # from this block on, they still stand in the free queue in order
        self._shared: set[int] = set()

    def blocks(self) -> tuple[int, int, int]:
        """Used, cached but unused, and free."""
        available = self._pool.get_num_free_blocks()
        free = self._uncached() if self._pool.enable_caching else available
        return len(self._pool.blocks) - 1 - available, available - free, free

    def shared(self, scheduled: SchedulerOutput) -> int:
        """Called for each step, since only a row that is new can begin to share a block."""
        blocks = self._pool.blocks
        for new in scheduled.scheduled_new_reqs:
            if new.num_computed_tokens:
                self._shared.update(*new.block_ids)
        self._shared = {block for block in self._shared if blocks[block].ref_cnt > 1}
        return len(self._shared)

    def _uncached(self) -> int:
        """They lead the free queue."""
        blocks, last = self._pool.blocks, len(self._pool.blocks) - 1
        while self._never_used < last and (
            blocks[self._never_used].block_hash is not None
            or blocks[self._never_used].next_free_block is not blocks[self._never_used + 1]
        ):
            self._never_used += 1
        queue = self._pool.free_block_queue
        count, block = 0, queue.fake_free_list_head.next_free_block
        while block is not queue.fake_free_list_tail and block.block_hash is None:
            if block.block_id == self._never_used:
                count, block = count + last - block.block_id, blocks[last]
            count, block = count + 1, block.next_free_block
        return count


class Inspector:
    """Takes snapshots. It learns what each block hash names from the requests that it watches."""

    def __init__(self, scheduler: Any, groups: Groups, mamba: MambaStates | None) -> None:
        self._scheduler, self._groups, self._mamba = scheduler, groups, mamba
        self._pool = scheduler.kv_cache_manager.block_pool
        self._managers = scheduler.kv_cache_manager.coordinator.single_type_managers
        self._watched: dict[Request, int] = {}  # with how many of its hashes have been named
        # EAGLE's KV at a position depends on the next token, so a hash has to cover that too.
        self._lookahead = scheduler.vllm_config.num_hash_lookahead_tokens
        self._names: dict[bytes, tuple[str | None, tuple[int, ...]]] = {}
        self._keys: dict[bytes, CachedBlock | State | None] = {}

    def watch(self, request: Request) -> None:
        self._watched[request] = 0

    def snapshot(self, kv_written: bool, states_written: bool) -> SchedulerSnapshot:
        """vLLM keys a block as it schedules the step that will fill it."""
        scheduler, blocks = self._scheduler, self._pool.blocks
        tables: dict[int, list[list[int]]] = {}
        for ours, group in enumerate(self._groups.attention):
            for name, table in self._managers[group].req_to_blocks.items():
                owned = tables.setdefault(int(name), [[] for _ in self._groups.attention])
                owned[ours] = [block.block_id - 1 for block in table]
        holds = [0] * len(blocks)
        for block in self._held():
            holds[block.block_id] += 1
        return SchedulerSnapshot(
            waiting=[int(request.request_id) for request in waiting_requests(scheduler)],
            running=[int(request.request_id) for request in scheduler.running],
            tables=tables,
            free=self._free(),
            refcounts=[block.ref_cnt for block in blocks[1:]],
            holds=holds[1:],
            cached=self._cached(states_written) if kv_written else None,
        )

    def rare_states(self, scheduled: SchedulerOutput, plan: StepPlan) -> list[str]:
        """Those of `fuzzing.COUNTERS` that a step has reached."""
        reached = {
            "mamba_hit": self._mamba and any(new.computed for new in plan.new),
            "mamba_copy_on_write": plan.copies,
            "deferred_free": self._scheduler.deferred_frees,
            "step_waits_for_transfer": plan.wait_for,
            "stale_output": any(
                self._scheduler.requests[name].num_stale_output_tokens
                for name in scheduled.preempted_req_ids or ()
                if name in self._scheduler.requests
            ),
        }
        return [name for name, yes in reached.items() if yes]

    def describe_block(self, block: int) -> str:
        state = self._pool.blocks[block + 1]
        return f"refcount {state.ref_cnt}" + (", cached" if state.block_hash else "")

    def _held(self) -> Iterator[KVCacheBlock]:
        for _, deferred in self._scheduler.deferred_frees:
            yield from deferred
        for group in self._groups.mamba:
            for table in self._managers[group].req_to_blocks.values():
                yield from table

    def _free(self) -> list[int]:
        queue = self._pool.free_block_queue
        free: list[int] = []
        block, tail = queue.fake_free_list_head.next_free_block, queue.fake_free_list_tail
        for _ in self._pool.blocks:  # no more than that, since a broken queue may have a cycle
            if block is None or block is tail:
                break
            free.append(block.block_id - 1)
            block = block.next_free_block
        if len(free) != queue.num_free_blocks:
            raise InvariantError(
                "blocks_add_up",
                f"vLLM counts {queue.num_free_blocks} free blocks, and its queue has {len(free)}",
            )
        return free

    def _cached(self, states_written: bool) -> dict[int, CachedBlock]:
        """From the map that lookups use, so that an entry which outlives its block shows."""
        self._name_new_hashes()
        index = self._pool.cached_block_hash_to_block
        entries = [*index._cache.items()]
        entries += [(key, block) for key, blocks in index._dup_ids.items() for block in blocks]
        cached: dict[int, CachedBlock] = {}
        for key, block in entries:
            if key not in self._keys:
                self._keys[key] = self._named_by(key)
            named = self._keys[key]
            if isinstance(named, CachedBlock):
                other = cached.setdefault(block - 1, named)
                if len(other.prefix) < len(named.prefix):
                    cached[block - 1] = named
            elif named and self._mamba and states_written:
                self._mamba.check_cached(block, named)
        return cached

    def _name_new_hashes(self) -> None:
        size = self._scheduler.hash_block_size
        for request, named in list(self._watched.items()):
            if len(request.block_hashes) > named:
                tokens = tuple(request.all_token_ids)
                for place in range(named, len(request.block_hashes)):
                    end = (place + 1) * size + self._lookahead
                    name = request.cache_salt, tokens[:end]
                    known = self._names.setdefault(request.block_hashes[place], name)
                    if known != name or len(tokens) < end:
                        detail = f"the hash of {end} tokens does not depend on all of them"
                        raise InvariantError("cached_block_holds_its_key", detail)
                self._watched[request] = len(request.block_hashes)
            if request.is_finished():
                del self._watched[request]

    def _named_by(self, key: bytes) -> CachedBlock | State | None:
        if (name := self._names.get(get_block_hash(key))) is None:
            return None
        group, (salt, tokens) = get_group_id(key), name
        prefix = tokens[: len(tokens) - self._lookahead]
        if group in self._groups.ours:
            return CachedBlock(self._groups.ours[group], salt, prefix)
        return State(group, salt, prefix)

    def leftovers(self) -> Iterator[str]:
        """What an idle scheduler should not have."""
        connector = self._scheduler.connector
        parts = [self._scheduler, *self._managers]
        for part in getattr(connector, "sub_connectors", [connector] if connector else []):
            parts.append(getattr(part, "connector_scheduler", part))
        for part in parts:
            for field, value in vars(part).items():
                if not (isinstance(value, _CONTAINERS) and value) or field in _EMPTIED_LATER:
                    continue
                if any(isinstance(item, Request) or _is_request_id(item) for item in value):
                    yield f"{type(part).__name__}.{field}"
            if isinstance(part, OffloadingConnectorScheduler):
                yield from _tier_leftovers(part)
        if any(self._scheduler._kv_fetch_counts.values()):
            yield "Scheduler._kv_fetch_counts"
        if self._scheduler._parked_reserved_blocks:
            yield "Scheduler._parked_reserved_blocks"
        if self._scheduler.has_requests():  # its loop would never sleep
            yield "Scheduler.has_requests()"


def _tier_leftovers(connector: OffloadingConnectorScheduler) -> Iterator[str]:
    for field in ("_job_statuses", "_block_id_to_pending_jobs", "_chunks_being_loaded"):
        if getattr(connector, field):
            yield f"OffloadingConnectorScheduler.{field}"
    tier = connector.manager
    if pinned := tier._num_chunks - tier._get_num_free_chunks() - tier._num_evictable_cache_chunks:
        yield f"the CPU tier, where {pinned} chunks can never be evicted"


def _is_request_id(item: object) -> bool:
    return isinstance(item, str) and item.isdigit()


def waiting_requests(scheduler: Any) -> list[Request]:
    return [*scheduler.kv_holding_waiting, *scheduler.async_kv_waiting, *scheduler.waiting]
