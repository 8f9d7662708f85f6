# Breaks padded_equals_unpadded; found by `testbed fuzz` at seed 11.
pool: {block_size: 1, num_blocks: 3}
scheduler: {graph_sizes: [2]}
faults: [graph_stale_padding]
workload:
  requests:
    - {id: e, prompt_len: 1, max_tokens: 3, n: 2}
checks: full
