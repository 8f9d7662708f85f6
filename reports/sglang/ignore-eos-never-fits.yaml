description: With ignore_eos, the longest output that SGLang allows is never admitted
engine: {kind: sglang}
pool: {num_blocks: 512, block_size: 16}
workload:
  requests:
    - {id: long, prompt_len: 8000, max_tokens: 175, ignore_eos: true}
    - {id: short, at_ms: 10, prompt_len: 10, max_tokens: 1}
