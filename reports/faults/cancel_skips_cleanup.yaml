# Breaks no_state_at_idle; found by `testbed fuzz` at seed 12.
delays: {submit_ms: 1}
faults: [cancel_skips_cleanup]
workload:
  requests:
    - {id: a, prompt_len: 1, max_tokens: 1}
checks: full
events:
  - {at_ms: 0, disconnect: a}
