# Breaks refusal_changes_nothing; found by `testbed fuzz` at seed 16.
pool: {num_blocks: 2}
faults: [beam_update_partial]
workload:
  requests:
    - {id: c, prompt_len: 1, max_tokens: 3, beam_width: 2}
checks: full
