# Breaks padded_equals_unpadded; found by `testbed fuzz` at seed 9.
scheduler: {graph_sizes: [2]}
faults: [graph_stale_padding]
workload:
  requests:
    - {id: c, prompt_len: 1, max_tokens: 1}
    - {id: f, prompt_len: 1, max_tokens: 2}
checks: full
