# Breaks no_load_under_a_step; found by `testbed fuzz` at seed 214.
model: {kv_groups: [full, window: 1]}
pool: {block_size: 2, num_blocks: 11, tiers: [{name: storage, num_blocks: 2}]}
scheduler: {steps_in_flight: 2}
faults: [freed_in_flight]
workload:
  streams:
    - {count: 2, concurrency: 1, turns: 2, prompt_len: 2, max_tokens: 3}
  requests:
    - {id: a_0, prompt_len: 6, max_tokens: 8, beam_width: 1}
    - {id: a, at_ms: 50, prompt_len: 6, max_tokens: 27}
checks: full
