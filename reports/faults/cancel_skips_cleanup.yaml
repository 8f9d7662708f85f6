# Breaks no_state_at_idle; found by `testbed fuzz` at seed 3.
delays: {submit_ms: 1}
faults: [cancel_skips_cleanup]
workload:
  requests:
    - {id: e, prompt_len: 1, max_tokens: 1, abort_after_ms: 0}
checks: full
