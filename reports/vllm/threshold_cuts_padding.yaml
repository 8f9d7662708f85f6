# `b` has one token to compute, which vLLM pads to four. Control: a threshold of 4.
engine: {kind: vllm, args: {long_prefill_token_threshold: 3}}
speculative: {draft_tokens: 3, acceptance: 0.7}
cost: {kind: constant, step_ms: 10}
workload:
  requests:
    - {id: a, prompt_len: 20, max_tokens: 20}
    - {id: b, at_ms: 20, prompt_len: 1, max_tokens: 2}
checks: full
