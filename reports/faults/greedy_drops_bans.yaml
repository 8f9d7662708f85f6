# Breaks bans_and_filters_hold; found by `testbed fuzz` at seed 19.
faults: [greedy_drops_bans]
workload:
  requests:
    - {id: a, prompt_len: 1, max_tokens: 1, sampling: {logit_bias: {40: 8}, temperature: 0}}
checks: full
