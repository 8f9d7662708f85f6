# Breaks completed_once; found by `testbed fuzz` at seed 18.
faults: [teardown_raises]
workload:
  requests:
    - {id: b, prompt_len: 1, max_tokens: 1}
checks: full
events:
  - {at_ms: 0, raise_in_teardown: b}
