# Breaks one_live_attempt; found by `testbed fuzz` at seed 0.
faults: [retry_keeps_stream]
workload:
  requests:
    - {id: c, prompt_len: 1, max_tokens: 1, timeout_ms: 0, retries: 1}
checks: full
