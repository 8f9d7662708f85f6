# Breaks inputs_unchanged; found by `testbed fuzz` at seed 0.
faults: [params_overwritten]
workload:
  requests:
    - {id: b, prompt_len: 1, max_tokens: 1}
checks: full
