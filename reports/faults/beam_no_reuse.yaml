# Breaks fitting_update_succeeds; found by `testbed fuzz` at seed 29.
pool: {block_size: 3, num_blocks: 10}
faults: [beam_no_reuse]
workload:
  requests:
    - {id: c, prompt_len: 9, max_tokens: 7, beam_width: 4}
checks: full
