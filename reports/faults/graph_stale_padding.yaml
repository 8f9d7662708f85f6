# Breaks padded_equals_unpadded; found by `testbed fuzz` at seed 5.
scheduler: {graph_sizes: [2]}
faults: [graph_stale_padding]
workload:
  requests:
    - {id: d, prompt_len: 1, max_tokens: 1}
    - {id: e, prompt_len: 1, max_tokens: 2}
checks: full
