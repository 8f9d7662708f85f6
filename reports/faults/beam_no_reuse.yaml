# Breaks fitting_update_succeeds; found by `testbed fuzz` at seed 42.
pool: {block_size: 2, num_blocks: 5}
faults: [beam_no_reuse]
workload:
  requests:
    - {id: f, prompt_len: 4, max_tokens: 3, beam_width: 3}
checks: full
