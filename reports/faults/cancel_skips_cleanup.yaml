# Breaks no_state_at_idle; found by `testbed fuzz` at seed 3.
delays: {tokenize_ms: 1}
faults: [cancel_skips_cleanup]
workload:
  requests:
    - {id: b, prompt_len: 1, max_tokens: 1}
checks: full
events:
  - {at_ms: 0, disconnect: b}
