# Breaks kv_matches_tokens; found by `testbed fuzz` at seed 59.
model: {kv_groups: [window: 2]}
pool: {block_size: 1, eviction: lfu}
faults: [window_one_short]
workload:
  requests:
    - {id: c, prompt_len: 1, max_tokens: 2}
checks: full
