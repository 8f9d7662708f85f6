# Breaks probs_match_reference; found by `testbed fuzz` at seed 0.
faults: [top_k_as_float]
workload:
  requests:
    - {id: b, prompt_len: 1, max_tokens: 1}
checks: full
