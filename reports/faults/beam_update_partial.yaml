# Breaks refusal_changes_nothing; found by `testbed fuzz` at seed 13.
pool: {block_size: 2, num_blocks: 13}
faults: [beam_update_partial]
workload:
  requests:
    - {id: a, prompt_len: 14, max_tokens: 5, beam_width: 3}
checks: full
