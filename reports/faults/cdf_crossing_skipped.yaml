# Breaks valid_row_samples; found by `testbed fuzz` at seed 0.
faults: [cdf_crossing_skipped]
workload:
  requests:
    - {id: b, prompt_len: 1, max_tokens: 1}
checks: full
