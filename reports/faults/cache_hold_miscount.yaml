# Breaks holds_count_in_full; found by `testbed fuzz` at seed 0.
replicas: {prefill: 1, transfer: {latency_ms: 8}}
faults: [cache_hold_miscount]
workload:
  requests:
    - {id: b, prompt_len: 17, max_tokens: 2, timeout_ms: 8, retries: 1}
checks: full
