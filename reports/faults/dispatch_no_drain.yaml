# Breaks dispatch_drains; found by `testbed fuzz` at seed 58.
dispatch: {workers: 1}
faults: [dispatch_no_drain]
workload:
  requests:
    - {id: d, prompt_len: 1, max_tokens: 1}
    - {id: c, prompt_len: 1, max_tokens: 1}
checks: full
events:
  - {at_ms: 0, raise_in_worker: d}
