# Breaks nan_row_fails; found by `testbed fuzz` at seed 19.
faults: [greedy_hides_nan]
workload:
  requests:
    - {id: c, prompt_len: 1, max_tokens: 1, sampling: {temperature: 0}}
checks: full
events:
  - {at_ms: 0, nan_logits: c}
