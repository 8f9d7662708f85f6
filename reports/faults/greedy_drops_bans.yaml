# Breaks bans_and_filters_hold; found by `testbed fuzz` at seed 32.
faults: [greedy_drops_bans]
workload:
  requests:
    - {id: c, prompt_len: 1, max_tokens: 1, sampling: {allowed_tokens: [0], temperature: 0}}
checks: full
