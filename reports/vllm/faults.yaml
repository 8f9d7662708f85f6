# One-line faults for reports/plant_faults.py. Each replaces `old`, which its file has once, by `new`.
# A number is that of the vLLM pull request whose fix the fault undoes.
free_in_flight:
  about: frees blocks that a step in flight may write (45357)
  file: v1/core/sched/scheduler.py
  old: "self.defer_block_free = True"
  new: "self.defer_block_free = False"
window_freed_early:
  about: slides a window past tokens that are still in flight (47728)
  file: v1/core/kv_cache_manager.py
  old: "max(0, total_computed_tokens - request.num_in_flight_tokens),"
  new: "total_computed_tokens,"
stale_output_applied:
  about: applies an output from before a preemption (48245)
  file: v1/core/sched/scheduler.py
  old: "request.num_preemptions += 1"
  new: "request.num_preemptions += 1; request.num_stale_output_tokens = 0"
mamba_hit_in_same_step:
  about: hits a Mamba state that this step has yet to write (29387)
  file: v1/core/single_type_kv_cache_manager.py
  old: "self.cached_blocks_this_step.add(block.block_hash)"
  new: "pass"
free_does_nothing:
  about: never frees a request's blocks
  file: v1/core/kv_cache_manager.py
  old: "self.coordinator.free(request)"
  new: "pass"
hit_without_reference:
  about: takes no reference to a block that it hits
  file: v1/core/single_type_kv_cache_manager.py
  old: "self.block_pool.touch(new_computed_blocks)\n        else:"
  new: "pass\n        else:"
hit_stays_in_free_queue:
  about: leaves a block that it hits in the free queue
  file: v1/core/block_pool.py
  old: "self.free_block_queue.remove(block)\n            block.ref_cnt += 1"
  new: "pass\n            block.ref_cnt += 1"
eviction_keeps_key:
  about: keeps the cache entry of an evicted block
  file: v1/core/block_pool.py
  old: "self.cached_block_hash_to_block.pop(block_hash, block.block_id)"
  new: "self.cached_block_hash_to_block.get_one_block(block_hash)"
reset_keeps_keys:
  about: keeps the cache's entries through a reset
  file: v1/core/block_pool.py
  old: "self.cached_block_hash_to_block.clear()"
  new: "pass"
reset_while_in_use:
  about: resets the cache while requests hold blocks
  file: v1/core/block_pool.py
  old: "if num_used_blocks != 1:"
  new: "if False:"
reset_delivers_stale_output:
  about: resumes after a reset and also delivers the output in flight
  file: v1/core/sched/scheduler.py
  old: "if output_is_stale and request.drop_stale_output:"
  new: "if False:"
caches_ahead_of_chunk:
  about: keys a block one token before a chunk fills it
  file: v1/core/kv_cache_manager.py
  old: "self.coordinator.cache_blocks(request, num_tokens_to_cache)"
  new: "self.coordinator.cache_blocks(request, min(num_tokens_to_cache + 1, request.num_tokens))"
caches_before_load:
  about: keys blocks whose load has not arrived
  file: v1/core/kv_cache_manager.py
  old: "if delay_cache_blocks:"
  new: "if False:"
salt_ignored:
  about: leaves the salt out of a block's hash
  file: v1/request.py
  old: "self.cache_salt: str | None = cache_salt"
  new: "self.cache_salt: str | None = None"
window_one_short:
  about: keeps one token too few behind a window
  file: v1/core/single_type_kv_cache_manager.py
  old: "return params.sliding_window - 1 + params.extra_retained_tokens"
  new: "return params.sliding_window - 2 + params.extra_retained_tokens"
rejected_drafts_kept:
  about: counts rejected drafts as computed
  file: v1/core/sched/scheduler.py
  old: "request.num_computed_tokens -= num_rejected"
  new: "pass"
placeholders_kept:
  about: keeps the placeholders of rejected drafts
  file: v1/core/sched/scheduler.py
  old: "request.num_output_placeholders -= num_rejected"
  new: "pass"
tokens_past_stop:
  about: emits accepted drafts that follow a stop
  file: v1/core/sched/scheduler.py
  old: "del new_token_ids[num_new:]"
  new: "pass"
one_token_too_many:
  about: stops one token after `max_tokens`
  file: v1/core/sched/utils.py
  old: "request.num_output_tokens >= request.max_tokens"
  new: "request.num_output_tokens > request.max_tokens"
preemption_keeps_position:
  about: resumes a victim where it stopped, without its blocks
  file: v1/core/sched/scheduler.py
  old: "request.num_computed_tokens = 0\n        if request.spec_token_ids:"
  new: "pass\n        if request.spec_token_ids:"
victim_lost:
  about: does not put a victim back in the queue
  file: v1/core/sched/scheduler.py
  old: "self.waiting.prepend_request(request)\n        self.reset_preempted_req_ids"
  new: "pass\n        self.reset_preempted_req_ids"
victim_stays_scheduled:
  about: runs a victim that was already in the step
  file: v1/core/sched/scheduler.py
  old: "if preempted_req in scheduled_running_reqs:"
  new: "if False:"
budget_not_charged:
  about: admits a request without charging its tokens to the step
  file: v1/core/sched/scheduler.py
  old: "token_budget -= num_new_tokens\n                input_budget -= num_new_tokens + draft_slots\n                request.status"
  new: "pass\n                input_budget -= num_new_tokens + draft_slots\n                request.status"
abort_frees_under_load:
  about: frees an aborted request's blocks while its load writes them
  file: v1/core/sched/scheduler.py
  old: "self._free_request(request, delay_free_blocks=delay_free_blocks)"
  new: "self._free_request(request)"
abort_leaves_reservation:
  about: keeps the reservation of a request that was aborted during its load
  file: v1/core/sched/scheduler.py
  old: "self._unreserve_parked(request)\n        self._set_kv_fetch_stage(request, None)"
  new: "pass\n        self._set_kv_fetch_stage(request, None)"
failed_load_trusted:
  about: takes a failed load for a good one
  file: v1/core/sched/scheduler.py
  old: "request.num_computed_tokens = 0\n                    self._refresh_queued_workload(request)"
  new: "pass\n                    self._refresh_queued_workload(request)"
whole_load_not_rewound:
  about: does not compute the last token again after a whole load
  file: v1/core/sched/scheduler.py
  old: "request.num_computed_tokens = request.num_tokens - 1"
  new: "pass"
sent_blocks_freed_at_once:
  about: frees a prompt's blocks before the decode side has read them
  file: v1/core/sched/scheduler.py
  old: "delay_free_blocks |= connector_delay_free_blocks"
  new: "pass"
store_not_flushed:
  about: reuses a block that a store is still reading
  file: distributed/kv_transfer/kv_connector/v1/offloading/worker.py
  old: "self.worker.wait(kv_connector_metadata.jobs_to_flush)"
  new: "pass"
failed_store_trusted:
  about: offers what a failed store never wrote
  file: distributed/kv_transfer/kv_connector/v1/offloading/common.py
  old: "self.failed_jobs.add(job_id)"
  new: "pass"
copy_on_write_reversed:
  about: copies a partial hit the wrong way
  file: v1/core/single_type_kv_cache_manager.py
  old: "self._pending_cow_copies.append((source_block, cow_block))\n        cow_block.ref_cnt += 1"
  new: "self._pending_cow_copies.append((cow_block, source_block))\n        cow_block.ref_cnt += 1"
victim_is_most_urgent:
  about: preempts the most urgent request
  file: v1/core/sched/scheduler.py
  old: "key=lambda r: (r.priority, r.arrival_time),"
  new: "key=lambda r: (-r.priority, r.arrival_time),"
victim_shifts_the_list:
  about: skips the request after a victim that was already in the step
  file: v1/core/sched/scheduler.py
  old: "if victim_index < req_index:"
  new: "if False:"
victim_keeps_drafts:
  about: leaves a withdrawn victim's drafts in the step
  file: v1/core/sched/scheduler.py
  old: "scheduled_spec_decode_tokens.pop(preempted_req_id, None)"
  new: "pass"
no_slots_for_drafter:
  about: gives a new row no slots for the drafter
  file: v1/core/sched/scheduler.py
  old: "num_lookahead_tokens=effective_lookahead_tokens,"
  new: "num_lookahead_tokens=0,"
loads_reserve_nothing:
  about: admits a load into the blocks that earlier loads will need
  file: v1/core/sched/scheduler.py
  old: "reserved_blocks=reserved_blocks,"
  new: "reserved_blocks=0,"
loads_not_counted:
  about: starts more loads in a step than its limit
  file: v1/core/sched/scheduler.py
  old: "num_async_kv_loads += 1"
  new: "pass"
watermark_ignored:
  about: admits requests below the watermark
  file: v1/core/kv_cache_manager.py
  old: "watermark_blocks = self.watermark_blocks"
  new: "pass"
hit_one_block_short:
  about: stops a hit one block early
  file: v1/core/single_type_kv_cache_manager.py
  old: "itertools.islice(full_block_hashes, max_length // block_size):"
  new: "itertools.islice(full_block_hashes, max(max_length // block_size - 1, 0)):"
new_blocks_not_zeroed:
  about: gives attention a block that held a Mamba state, without zeroing it
  file: v1/core/single_type_kv_cache_manager.py
  old: "self.new_block_ids.extend(b.block_id for b in new_blocks)"
  new: "pass"
load_is_zeroed:
  about: zeroes the blocks that a load is filling
  file: v1/core/single_type_kv_cache_manager.py
  old: "if self._record_new_block_ids and record_for_zeroing:\n            self.new_block_ids.extend(b.block_id"
  new: "if self._record_new_block_ids:\n            self.new_block_ids.extend(b.block_id"
