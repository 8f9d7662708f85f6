# Breaks fitting_update_succeeds; found by `testbed fuzz` at seed 31.
pool: {block_size: 3, num_blocks: 6}
faults: [beam_no_reuse]
workload:
  requests:
    - {id: a_1, prompt_len: 1, max_tokens: 6, beam_width: 3}
checks: full
