# Breaks counters_are_disjoint; found by `testbed fuzz` at seed 0.
faults: [philox_overlap]
workload:
  requests:
    - {id: a, prompt_len: 1, max_tokens: 5, sampling: {top_k: 1, algorithm: rejection}}
checks: full
