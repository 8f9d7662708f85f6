# Breaks events_touch_only_their_request; found by `testbed fuzz` at seed 8.
faults: [stale_cleanup]
workload:
  requests:
    - {id: e, prompt_len: 1, max_tokens: 1, abort_after_ms: 7}
    - {id: e, at_ms: 7, prompt_len: 1, max_tokens: 1}
checks: full
