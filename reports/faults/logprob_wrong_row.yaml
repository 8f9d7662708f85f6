# Breaks logprobs_match_source_row; found by `testbed fuzz` at seed 19.
faults: [logprob_wrong_row]
workload:
  requests:
    - {id: e, prompt_len: 1, max_tokens: 1}
    - {id: d, prompt_len: 1, max_tokens: 1, sampling: {top_logprobs: 1}}
checks: full
