# Breaks cached_block_holds_its_key; found by `testbed fuzz` at seed 378.
model: {kv_groups: [full, window: 1]}
pool: {block_size: 1, num_blocks: 4}
scheduler: {preemption: lowest_priority}
faults: [withdrawn_victim_cached]
workload:
  requests:
    - {id: f, prompt_len: 1, max_tokens: 2}
    - {id: c, prompt_len: 1, max_tokens: 2, priority: -4}
checks: full
