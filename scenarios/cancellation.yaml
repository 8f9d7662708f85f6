# An abort in each phase. Look at `output_tokens` and `counters`. The call ends at once, and the
# scheduler hears of it 15 ms later; by then the id `again` belongs to a new request, which finishes.
scheduler: {max_num_seqs: 2}
cost: {kind: constant, step_ms: 10}
delays: {tokenize_ms: 4, submit_ms: 4, abort_ms: 15, disconnect_ms: 20}
checks: full
workload:
  requests:
    - {id: again, prompt_len: 16, max_tokens: 50}
    - {id: gone, prompt_len: 16, max_tokens: 50}
    - {id: tokenizing, prompt_len: 16, abort_after_ms: 2}
    - {id: on-the-wire, prompt_len: 16, abort_after_ms: 6}
    - {id: queued, prompt_len: 16, abort_after_ms: 20}
    - {id: again, at_ms: 46, prompt_len: 16, max_tokens: 5}
events:
  - {at_ms: 45, abort: again}
  - {at_ms: 45, disconnect: gone}
expect:
  summary: {outcomes.aborted: 5, counters.abort_in_flight: 2, counters.abort_before_scheduler: 2}
  requests:
    again: [{outcome: aborted, output_tokens: 3}, {outcome: length}]
    gone: {reason: the client disconnected, finish_ms: 65}
