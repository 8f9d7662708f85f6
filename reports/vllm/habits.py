"""Each function gives a running vLLM one habit of the built-in engine, for `compare_steps.py`.

They show that docs/engines.md lists every difference. Nothing else changes vLLM.
"""

from testbed.core.pool import blocks_for


def _managers(vllm):
    return vllm.kv_cache_manager.coordinator.single_type_managers


def _wrap(owner, name, before=None, after=None):
    method = getattr(owner, name)

    def wrapped(*arguments, **options):
        if before:
            before(*arguments)
        result = method(*arguments, **options)
        if after:
            after(*arguments)
        return result

    setattr(owner, name, wrapped)


def no_padding(adapter):
    """vLLM pads no row when the number of drafts depends on the batch's size."""
    vllm = adapter._vllm
    if vllm.num_spec_tokens:
        vllm.dynamic_sd_lookup = [vllm.num_spec_tokens] * (vllm.max_num_running_reqs + 1)


def rejected_drafts_return_blocks(adapter):
    vllm, worker = adapter._vllm, adapter._worker

    def give_back(*_):
        for request in vllm.running:
            kept, name = (
                blocks_for(request.num_computed_tokens, vllm.block_size),
                request.request_id,
            )
            for group, theirs in enumerate(adapter._groups.attention):
                table = _managers(vllm)[theirs].req_to_blocks[name]
                if len(table) > kept:
                    vllm.kv_cache_manager.block_pool.free_blocks(reversed(table[kept:]))
                    del table[kept:]
                    slot = worker.slots[name]
                    worker._tables.set(slot, group, worker._tables.get(slot, group)[:kept].copy())

    _wrap(vllm, "update_from_output", after=give_back)


def windows_slide_first(adapter):
    vllm = adapter._vllm

    def slide(*_):
        for request in vllm.running:
            if not vllm._needs_no_more_steps(request):
                position = max(request.num_computed_tokens - request.num_in_flight_tokens, 0)
                vllm.kv_cache_manager.coordinator.remove_skipped_blocks(
                    request.request_id, position
                )

    _wrap(vllm, "schedule", before=slide)


def windows_reserve_past_a_hit(adapter):
    """vLLM subtracts the blocks behind a hit's window from a window's cap."""
    for manager in _managers(adapter._vllm):
        if cap := manager.max_admission_blocks_per_request:
            _raise_cap_for_hits(manager, cap)


def _raise_cap_for_hits(manager, cap):
    def raise_cap(name, tokens, hits, computed, *_):
        behind = manager.get_num_skipped_tokens(computed) // manager.block_size
        manager.max_admission_blocks_per_request = cap + behind

    _wrap(manager, "get_num_blocks_to_allocate", before=raise_cap)


def withdrawn_victim_loses_keys(adapter):
    vllm, keyed = adapter._vllm, []

    def note(*_):
        keyed[:] = [dict(manager.num_cached_block) for manager in _managers(vllm)]

    def forget(request, *_):
        for manager, counts in zip(_managers(vllm), keyed, strict=True):
            fresh = manager.req_to_blocks[request.request_id][counts.get(request.request_id, 0) :]
            vllm.kv_cache_manager.evict_blocks({block.block_id for block in fresh})

    _wrap(vllm, "schedule", before=note)
    _wrap(vllm, "_preempt_request", before=forget)


def aborts_free_last(adapter):
    """Of the requests that end with a synchronous step, ours frees the aborted ones last."""
    vllm, late = adapter._vllm, []
    free = vllm.kv_cache_manager.free

    def free_or_wait(request):
        waits = request.status.name == "FINISHED_ABORTED" and adapter._in_flight
        (late.append if waits else free)(request)

    def free_the_late(*_):
        while late:
            free(late.pop(0))

    if not vllm.scheduler_config.async_scheduling:
        vllm.kv_cache_manager.free = free_or_wait
        _wrap(vllm, "update_from_output", after=free_the_late)


HABITS = {
    habit.__name__: habit
    for habit in (
        no_padding,
        rejected_drafts_return_blocks,
        windows_slide_first,
        windows_reserve_past_a_hit,
        withdrawn_victim_loses_keys,
        aborts_free_last,
    )
}
