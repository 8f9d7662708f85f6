# Breaks emitted_equals_sampled; found by `testbed fuzz` at seed 0.
faults: [token_wrong_column]
workload:
  requests:
    - {id: a, prompt_len: 1, max_tokens: 1}
    - {id: c, prompt_len: 2, max_tokens: 1}
checks: full
