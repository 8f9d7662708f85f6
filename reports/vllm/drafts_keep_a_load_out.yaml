# The prompt fills the last block of the pool. Control: 17 blocks.
engine: {kind: vllm}
pool: {num_blocks: 16}
speculative: {draft_tokens: 3, acceptance: 0.7}
replicas: {prefill: 1}
workload:
  requests:
    - {id: a, prompt_len: 250, max_tokens: 2}
checks: full
