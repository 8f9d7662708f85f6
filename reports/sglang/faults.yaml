# One-line faults for reports/plant_faults.py. Each replaces `old`, which its file has once, by `new`.
# A number is that of the SGLang pull request whose fix the fault undoes.
length_before_stop:
  about: lets `max_new_tokens` beat a stop token among drafts (33758)
  file: srt/managers/req.py
  old: "if self._check_token_based_finish(new_accepted_tokens):"
  new: "if len(self.output_ids) < self.sampling_params.max_new_tokens and self._check_token_based_finish(new_accepted_tokens):"
window_charged_twice:
  about: charges a whole window for a short resume (32379)
  file: srt/mem_cache/prefill_budget.py
  old: "+ min(extend_input_len + max_new_tokens, sliding_window_size)"
  new: "+ sliding_window_size"
no_chunk_cap:
  about: never cuts a chunk that the window pool cannot hold (31681)
  file: srt/mem_cache/prefill_budget.py
  old: "if chunk_limit is None or cap <= 0:"
  new: "if True:"
output_not_clamped:
  about: leaves the spare page out when it lowers `max_new_tokens` (25126)
  file: srt/mem_cache/allocator/base.py
  old: "token_capacity - paged_input - self.page_size - 1)"
  new: "token_capacity - input_tokens - 1)"
drafts_not_freed:
  about: keeps the slots that were allocated past the last token (12224)
  file: srt/mem_cache/common.py
  old: "    if start_p < end_p:"
  new: "    if False:"
tail_page_freed_twice:
  about: frees spare slots from the middle of a page that is already free
  file: srt/mem_cache/common.py
  old: "start_p = ceil_align(start_p, page_size)"
  new: "start_p = start_p // page_size * page_size"
prefix_freed:
  about: frees a request's cached prefix with its own slots
  file: srt/mem_cache/common.py
  old: "[(req.kv.cache_protected_len, owned_kv_len)],"
  new: "[(0, owned_kv_len)],"
lock_kept:
  about: keeps the tree's lock of a request that is retracted or aborted
  file: srt/mem_cache/common.py
  old: "    tree_cache.unlock(req.lock)"
  new: "    checkpoint and tree_cache.unlock(req.lock)"
salt_ignored:
  about: leaves the salt out of cache keys
  file: srt/mem_cache/radix_cache.py
  old: "self.cache_salt = cache_salt or None"
  new: "self.cache_salt = None"
chunk_cached_whole:
  about: caches a whole prompt after its first chunk
  file: srt/mem_cache/common.py
  old: "    up_to = req.extend_end\n"
  new: "    up_to = max(req.extend_end, len(req.origin_input_ids))\n"
last_token_cached:
  about: caches the slot of a last token that no step has computed
  file: srt/mem_cache/common.py
  old: "tree_cache.checkpoint(req, up_to=owned_kv_len)"
  new: "tree_cache.checkpoint(req, up_to=owned_kv_len + 1)"
table_not_repointed:
  about: leaves a row on its own pages once the tree has freed them as duplicates
  file: srt/mem_cache/unified_radix_cache.py
  old: "            new_indices[req.kv.cache_protected_len :],"
  new: "            values[req.kv.cache_protected_len :],"
whole_prompt_hit:
  about: lets a hit cover the last token of the prompt
  file: srt/managers/req.py
  old: "max_prefix_len = input_len - 1"
  new: "max_prefix_len = input_len"
split_drops_lock:
  about: gives the upper half of a split node no lock (Python tree)
  file: srt/mem_cache/unified_cache/components/base.py
  old: "parent_cd.lock_ref = child_cd.lock_ref"
  new: "parent_cd.lock_ref = 0"
short_window_hit:
  about: takes a hit that has less than a window of KV (Python tree)
  file: srt/mem_cache/unified_cache/components/swa.py
  old: 'return state["len"] >= sliding_window_size'
  new: "return True"
window_freed_early:
  about: slides a window two tokens too far while decoding
  file: srt/managers/schedule_batch.py
  old: "req, req.seqlen - 1, eviction_interval=window_interval"
  new: "req, req.seqlen + 1, eviction_interval=window_interval"
stale_output_applied:
  about: applies a step's output to a request that was retracted meanwhile
  file: srt/managers/scheduler.py
  old: "            or req in self.chunked_reqs\n"
  new: "            or req in self.chunked_reqs or req in self.waiting_queue\n"
retracted_request_lost:
  about: does not queue a retracted request again
  file: srt/managers/scheduler.py
  old: "self._add_request_to_queue(req, is_retracted=True)"
  new: "pass"
preempted_request_lost:
  about: loses the victims of a preemption whose cause is not admitted after all
  file: srt/managers/scheduler.py
  old: "was not admitted.\n            for req in adder.preempt_list:"
  new: "was not admitted.\n            for req in ():"
empty_batch_stays_full:
  about: keeps admission shut once the batch has emptied
  file: srt/managers/scheduler.py
  old: "        if running_batch.is_empty():\n            # An empty batch"
  new: "        if False:\n            # An empty batch"
chunked_abort_ignored:
  about: ignores an abort between two chunks of a prefill
  file: srt/managers/scheduler.py
  old: "                self._pending_chunked_abort_req = chunked_req\n"
  new: "                pass\n"
abort_misses_prefill:
  about: does not look for an aborted request in the batch that was just launched
  file: srt/managers/scheduler.py
  old: "inflight_batches = [self.running_batch, self.last_batch]"
  new: "inflight_batches = [self.running_batch]"
flush_keeps_tree:
  about: frees all pages in a flush, and leaves them in the tree
  file: srt/managers/scheduler.py
  old: "            self.tree_cache.reset()"
  new: "            pass"
pause_leaves_chunk:
  about: does not retract the chunked request in a pause
  file: srt/managers/scheduler.py
  old: "retract_reqs.append(self.chunked_req)"
  new: "pass"
relay_out_of_order:
  about: relays the sampled tokens in the order of the table, not of the batch
  file: srt/managers/overlap_utils.py
  old: "batch.input_ids = future_map.output_tokens_buf[batch.req_pool_indices]"
  new: "batch.input_ids = future_map.output_tokens_buf[batch.req_pool_indices.sort()[0]]"
tokens_past_stop:
  about: streams the drafts that were accepted after a stop
  file: srt/managers/scheduler_components/output_streamer.py
  old: "output_ids_ = req.output_ids_through_stop"
  new: "output_ids_ = req.output_ids"
load_not_fenced:
  about: starts a load from the host under a forward that may write its pages
  file: srt/managers/cache_controller.py
  old: "if self.load_fence_stream is not None:"
  new: "if False:"
forward_ahead_of_load:
  about: does not make a forward wait for the KV that it loads
  file: srt/managers/cache_controller.py
  old: "        return producer_id\n"
  new: "        return -1\n"
