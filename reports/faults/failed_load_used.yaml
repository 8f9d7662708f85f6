# Breaks cached_block_holds_its_key; found by `testbed fuzz` at seed 30.
replicas: {prefill: 1}
faults: [failed_load_used]
workload:
  requests:
    - {id: a, prompt_len: 16, max_tokens: 2}
checks: full
events:
  - {at_ms: 0, fail_transfer: a}
