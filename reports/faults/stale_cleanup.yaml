# Breaks events_touch_only_their_request; found by `testbed fuzz` at seed 5.
faults: [stale_cleanup]
workload:
  requests:
    - {id: a, prompt_len: 1, max_tokens: 1, abort_after_ms: 12}
    - {id: a, at_ms: 12, prompt_len: 1, max_tokens: 1}
checks: full
