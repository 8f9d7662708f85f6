# Breaks streams_are_independent; found by `testbed fuzz` at seed 0.
faults: [sibling_same_stream]
workload:
  requests:
    - {id: a, prompt_len: 1, max_tokens: 1, n: 2}
checks: full
