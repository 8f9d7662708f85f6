# Breaks counters_are_disjoint; found by `testbed fuzz` at seed 2.
faults: [philox_overlap]
workload:
  requests:
    - {id: b, prompt_len: 1, max_tokens: 1, sampling: {top_k: 1, algorithm: rejection}}
checks: full
