# Needs blocks of one token. Control: prompts of [7, 8].
engine: {kind: vllm}
pool: {block_size: 1, num_blocks: 100, tiers: [{name: host, num_blocks: 100}]}
workload:
  requests:
    - {id: a, prompt: [7], max_tokens: 1}
    - {id: b, at_ms: 100, prompt: [7], max_tokens: 1}
checks: full
