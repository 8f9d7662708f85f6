# Breaks counters_are_disjoint; found by `testbed fuzz` at seed 50.
faults: [philox_overlap]
workload:
  requests:
    - {id: g, prompt_len: 12, max_tokens: 1, sampling: {top_k: 2, algorithm: rejection}}
checks: full
