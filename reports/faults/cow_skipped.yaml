# Breaks tail_is_private; found by `testbed fuzz` at seed 0.
faults: [cow_skipped]
workload:
  requests:
    - {id: a, prompt_len: 1, max_tokens: 2, n: 2}
checks: full
