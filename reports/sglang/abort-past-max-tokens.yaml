description: An aborted request streams its accepted drafts past max_tokens
engine: {kind: sglang}
pool: {num_blocks: 64, block_size: 16}
speculative: {draft_tokens: 3, acceptance: 1}
cost: {kind: constant, step_ms: 10}
checks: full
workload:
  requests:
    - {id: a, prompt_len: 100, max_tokens: 2, abort_after_ms: 5}
