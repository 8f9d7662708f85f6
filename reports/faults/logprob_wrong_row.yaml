# Breaks logprobs_match_source_row; found by `testbed fuzz` at seed 26.
model: {permute_logits: true}
faults: [logprob_wrong_row]
workload:
  requests:
    - {id: d, prompt_len: 1, max_tokens: 1, sampling: {logprobs: raw}}
    - {id: b, prompt_len: 1, max_tokens: 1}
checks: full
