# Breaks no_state_at_idle; found by `testbed fuzz` at seed 13.
faults: [duplicate_id_partial]
workload:
  requests:
    - {id: a, prompt_len: 1, max_tokens: 1}
    - {id: a, prompt_len: 1, max_tokens: 1}
checks: full
