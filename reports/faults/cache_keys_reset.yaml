# Breaks hit_counted_once; found by `testbed fuzz` at seed 1.
pool: {block_size: 1}
faults: [cache_keys_reset]
workload:
  requests:
    - {id: a, prompt_len: 2, max_tokens: 2, beam_width: 1}
checks: full
