# Each step verifies three drafts, of which each is right with a chance of 0.7. Look at `steps`
# and `speculative`; with --set speculative=null the 60 tokens take 60 steps, and are the same.
pool: {num_blocks: 16}
speculative: {draft_tokens: 3, acceptance: 0.7}
cost: {kind: constant, step_ms: 10}
checks: full
workload:
  requests:
    - {id: a, prompt_len: 20, max_tokens: 60}
    - {id: b, prompt_len: 20, max_tokens: 60, sampling: {repetition_penalty: 1.2, logprobs: raw}}
expect:
  summary: {output_tokens: 120, steps: {max: 35}, speculative.accepted: {min: 50}}
