# Breaks emitted_equals_sampled; found by `testbed fuzz` at seed 2.
faults: [token_wrong_column]
workload:
  requests:
    - {id: d, prompt_len: 1, max_tokens: 1}
    - {id: f, prompt_len: 2, max_tokens: 1}
checks: full
