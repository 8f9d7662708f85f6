# Breaks tail_is_private; found by `testbed fuzz` at seed 1.
faults: [cow_skipped]
workload:
  requests:
    - {id: c, prompt_len: 1, max_tokens: 2, n: 2}
checks: full
