"""Every fault: what is wrong, where it was described, and which invariant stands against it."""

from typing import NamedTuple

from testbed.faults import front_end, output, pool, sampler, scheduler

_RTP = "alibaba/rtp-llm PR 1447"
_IDS = "sgl-project/sglang PR 34160"
_STREAMER = "sgl-project/sglang PR 25635"
_VLLM = "vllm-project/vllm"
_RISK = "a risk of the feature"

CAVEAT = (
    "A fault from RTP-LLM or SGLang is modelled on a review finding: a reviewer's claim or a "
    "stated risk, not a confirmed bug. Those marked ? look mistaken against RTP-LLM's source at "
    "other commits. One from vLLM is the kind of bug that its issue or pull request describes."
)


class Fault(NamedTuple):
    name: str
    finding: str
    source: str
    invariant: str
    part: str  # the entry of the parts table that it replaces
    wrong: type
    doubtful: bool = False


_ALL = (
    Fault("beam_prune_leak", "a pruned beam releases only its last block",
          _RTP, "refcounts", "pool", pool.ReleasesOnlyLastBlock, doubtful=True),
    Fault("beam_update_partial", "a refused beam update has already released blocks",
          _RTP, "refusal_changes_nothing", "pool", pool.ReleasesBeforeChecking),
    Fault("beam_no_reuse", "dying blocks do not count toward copies",
          _RTP, "fitting_update_succeeds", "pool", pool.IgnoresDyingBlocks),
    Fault("cache_hold_miscount", "several holds on a block count as one",
          _RTP, "holds_count_in_full", "pool", pool.HoldsAreFlags, doubtful=True),
    Fault("cache_keys_reset", "a beam update repeats the prefix match and counts its hits again",
          _RTP, "hit_counted_once", "cluster", output.MatchesAgain),
    Fault("cow_skipped", "a shared tail is written in place",
          _RTP, "tail_is_private", "pool", pool.SharesPartialTails),
    Fault("philox_overlap", "draws share a seed and reserve fewer counters than they may use",
          _RTP, "counters_are_disjoint", "sampler", sampler.ReservesTooFewCounters),
    Fault("sibling_same_stream", "the samples of one request share a random stream",
          _RTP, "streams_are_independent", "front_end", front_end.OneSeedForAllSamples),
    Fault("cdf_crossing_skipped", "a crossing counts only if the token's own probability exceeds u",
          _RTP, "valid_row_samples", "sampler", sampler.SkipsUnlikelyCrossings, doubtful=True),
    Fault("params_overwritten", "'no limit' is written into the caller's top_k",
          _RTP, "inputs_unchanged", "sampler", sampler.WritesNoLimitIntoTopK),
    Fault("top_k_as_float", "int32 2^30 is read as float 2.0 when renormalising",
          _RTP, "probs_match_reference", "sampler", sampler.ReadsTopKAsFloat),
    Fault("greedy_drops_bans", "restoring greedy rows undoes penalties and bans",
          _RTP, "bans_and_filters_hold", "sampler", sampler.RestoresGreedyRows),
    Fault("greedy_hides_nan", "the argmax path reports no failure",
          _RTP, "nan_row_fails", "sampler", sampler.ArgmaxNeverFails),
    Fault("logprob_wrong_row", "logprobs ignore indices",
          _RTP, "logprobs_match_source_row", "sampler", sampler.LogprobsIgnoreIndices),
    Fault("abort_misses_children", "the caller's id does not reach its samples",
          _IDS, "whole_group_ends", "front_end", front_end.AbortsByExactId),
    Fault("duplicate_id_partial", "a rejected batch stays half registered",
          _IDS, "no_state_at_idle", "front_end", front_end.RegistersAsItChecks),
    Fault("cancel_skips_cleanup", "a cancel before scheduling leaves its state",
          _IDS, "no_state_at_idle", "front_end", front_end.LeavesCleanupToScheduler),
    Fault("stale_cleanup", "late cleanup hits a new request with the same id",
          _IDS, "events_touch_only_their_request", "front_end", front_end.CleansUpById),
    Fault("retry_keeps_stream", "a retry leaves the old attempt running",
          _RTP, "one_live_attempt", "front_end", front_end.RetriesWithoutRecall),
    Fault("teardown_raises", "an exception in teardown skips the rest",
          _RTP, "completed_once", "front_end", front_end.OneTryAroundTeardown),
    Fault("dispatch_no_drain", "an error is raised while other workers still write",
          _RTP, "dispatch_drains", "dispatcher", output.RaisesAtFirstFailure),
    Fault("final_chunk_lost", "one finishing path never calls the streamer",
          _STREAMER, "one_final_chunk", "results", output.PrefillPathSkipsStreamer),
    Fault("stop_ids_container", "stop ids in a tuple never match",
          _RTP, "stops_as_alone", "settings", output.TupleIsOneId),
    Fault("token_wrong_column", "with mixed lengths the new token is read from another column",
          _RTP, "emitted_equals_sampled", "outputs", output.ReadsLastColumn),
    Fault("graph_stale_padding", "a batch that shrinks leaves old rows in the captured buffers",
          _RTP, "padded_equals_unpadded", "batch", output.KeepsOldRows),
    Fault("freed_in_flight", "a load fills freed blocks that a step in flight still touches",
          f"{_VLLM} 45357", "no_load_under_a_step", "loads", scheduler.LoadsUnderStep),
    Fault("stale_output_applied", "a token in flight is sent after a preemption, and drawn again",
          f"{_VLLM} 48245", "emitted_equals_sampled", "lifecycle", scheduler.AppliesStaleOutput),
    Fault("withdrawn_victim_cached", "a victim is taken out of the step that has keyed its blocks",
          f"{_VLLM} 43569", "cached_block_holds_its_key", "scheduler",
          scheduler.KeysBlocksAsItAllocates),
    Fault("window_freed_in_flight", "a window slides past blocks that a step in flight reads",
          f"{_VLLM} 47728", "steps_keep_their_blocks", "windows", scheduler.SlidesPastStepInFlight),
    Fault("window_one_short", "a window's first token lies in a block that has been freed",
          _RISK, "kv_matches_tokens", "pool", pool.WindowOneShort),
    Fault("rejected_draft_cached", "a block gets its key while it holds a rejected draft",
          _RISK, "cached_block_holds_its_key", "drafts", scheduler.KeysRejectedDrafts),
    Fault("failed_load_used", "a request runs on the blocks of a load that failed",
          _RISK, "cached_block_holds_its_key", "loads", scheduler.IgnoresFailedLoads),
)  # fmt: skip
FAULTS = {fault.name: fault for fault in _ALL}

# Races between GPU streams, which no seed could replay: each finding, and what rules it out.
NOT_PLANTED = {
    "graph buffers are written unordered with the replay": "both are on one stream",
    "dispatch workers share one stream": "each has its own, ordered after the producer's",
}
