# Breaks completed_once; found by `testbed fuzz` at seed 27.
faults: [teardown_raises]
workload:
  requests:
    - {id: f, prompt_len: 1, max_tokens: 1, n: 2}
checks: full
events:
  - {at_ms: 0, raise_in_teardown: f_0}
