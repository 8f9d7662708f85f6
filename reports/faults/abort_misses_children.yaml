# Breaks whole_group_ends; found by `testbed fuzz` at seed 83.
faults: [abort_misses_children]
workload:
  requests:
    - {id: g, prompt_len: 1, max_tokens: 1, n: 2}
checks: full
events:
  - {at_ms: 0, abort: g}
