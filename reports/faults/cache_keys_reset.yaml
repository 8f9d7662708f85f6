# Breaks hit_counted_once; found by `testbed fuzz` at seed 3.
faults: [cache_keys_reset]
workload:
  requests:
    - {id: g, prompt_len: 17, max_tokens: 2, beam_width: 1}
checks: full
