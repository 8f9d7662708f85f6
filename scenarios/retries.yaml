# `patient` times out twice behind `hog`, and its third attempt finishes. Each retry cancels the
# attempt before it. Look at `attempts`. `hasty` has no retry, and ends as `timeout`.
scheduler: {max_num_seqs: 1}
cost: {kind: constant, step_ms: 10}
checks: full
workload:
  requests:
    - {id: hog, prompt_len: 16, max_tokens: 18}
    - {id: patient, prompt_len: 16, max_tokens: 5, timeout_ms: 100, retries: 3}
    - {id: hasty, prompt_len: 16, max_tokens: 5, timeout_ms: 100}
expect:
  requests:
    patient: {outcome: length, attempts: 3, finish_ms: 250}
    hasty: {outcome: timeout, finish_ms: 100}
