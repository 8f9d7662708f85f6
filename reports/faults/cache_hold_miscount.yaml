# Breaks holds_count_in_full; found by `testbed fuzz` at seed 27.
replicas: {prefill: 1}
faults: [cache_hold_miscount]
workload:
  requests:
    - {id: a_1, prompt_len: 16, max_tokens: 2, n: 2}
checks: full
