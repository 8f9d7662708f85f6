# Breaks counters_are_disjoint; found by `testbed fuzz` at seed 79.
seed: 79
model: {vocab_size: 15}
faults: [philox_overlap]
workload:
  requests:
    - {id: a, prompt_len: 2, max_tokens: 1, n: 2, sampling: {top_p: 0.6, algorithm: rejection}}
checks: full
