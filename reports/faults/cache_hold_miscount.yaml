# Breaks holds_count_in_full; found by `testbed fuzz` at seed 2.
pool: {block_size: 1}
replicas: {prefill: 1}
faults: [cache_hold_miscount]
workload:
  requests:
    - {id: a, prompt: [228], max_tokens: 2}
    - {id: c, prompt: [228, 121], max_tokens: 2}
checks: full
