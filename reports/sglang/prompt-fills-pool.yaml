description: A prompt that SGLang accepts, and can never admit
engine: {kind: sglang}
pool: {num_blocks: 512, block_size: 16}
workload:
  requests:
    - {id: long, prompt_len: 8180, max_tokens: 1}
    - {id: short, at_ms: 10, prompt_len: 10, max_tokens: 1}
