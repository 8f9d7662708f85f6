# Breaks streams_are_independent; found by `testbed fuzz` at seed 22.
faults: [sibling_same_stream]
workload:
  requests:
    - {id: h, prompt_len: 1, max_tokens: 1, n: 2}
checks: full
