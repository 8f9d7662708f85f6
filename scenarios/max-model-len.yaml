# A context of 32 tokens. One output is cut short, and a prompt that leaves no room is rejected.
pool: {num_blocks: 8}
scheduler: {max_model_len: 32}
cost: {kind: constant, step_ms: 10}
checks: full
workload:
  requests:
    - {id: fits, prompt_len: 16, max_tokens: 16}
    - {id: cut, prompt_len: 30, max_tokens: 16}
    - {id: too-long, prompt_len: 32}
expect:
  requests:
    fits: {outcome: length, output_tokens: 16}
    cut: {outcome: length, output_tokens: 2}
    too-long: {outcome: rejected}
