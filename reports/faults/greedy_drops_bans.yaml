# Breaks bans_and_filters_hold; found by `testbed fuzz` at seed 26.
faults: [greedy_drops_bans]
workload:
  requests:
    - {id: a, prompt_len: 1, max_tokens: 1, sampling: {allowed_tokens: [0], temperature: 0}}
checks: full
