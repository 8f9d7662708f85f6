# Breaks logprobs_match_source_row; found by `testbed fuzz` at seed 59.
model: {permute_logits: true}
faults: [logprob_wrong_row]
workload:
  requests:
    - {id: e, prompt_len: 1, max_tokens: 1, sampling: {top_logprobs: 1}}
    - {id: evicts, prompt_len: 1, max_tokens: 1}
checks: full
