# Breaks refusal_changes_nothing; found by `testbed fuzz` at seed 31.
pool: {num_blocks: 3}
faults: [beam_update_partial]
workload:
  requests:
    - {id: a_1, prompt_len: 1, max_tokens: 6, beam_width: 3}
checks: full
