# Breaks dispatch_drains; found by `testbed fuzz` at seed 10.
dispatch: {workers: 1}
faults: [dispatch_no_drain]
workload:
  requests:
    - {id: a, prompt_len: 1, max_tokens: 2, n: 2}
checks: full
events:
  - {at_ms: 0, raise_in_worker: a}
