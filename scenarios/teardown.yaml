# The first step of a teardown raises. The error is listed in `teardown_errors`, the other steps
# still run, and so the id is free for the next request.
cost: {kind: constant, step_ms: 10}
checks: full
workload:
  requests:
    - {id: a, prompt_len: 16, max_tokens: 4}
    - {id: a, at_ms: 100, prompt_len: 16, max_tokens: 4}
events:
  - {at_ms: 15, raise_in_teardown: a}
expect:
  summary: {counters.teardown_error: 1, outcomes.length: 2}
