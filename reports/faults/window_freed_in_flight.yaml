# Breaks steps_keep_their_blocks; found by `testbed fuzz` at seed 23.
model: {kv_groups: [window: 1]}
scheduler: {steps_in_flight: 2}
speculative: {draft_tokens: 1, acceptance: 0.9}
faults: [window_freed_in_flight]
workload:
  requests:
    - {id: c, prompt_len: 15, max_tokens: 3}
checks: full
