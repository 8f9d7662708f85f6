description: A load locks window blocks that admission did not charge, and the scheduler crashes
engine: {kind: sglang, args: {swa_full_tokens_ratio: 0.1}}
model: {kv_groups: [full, {window: 1024}]}
pool:  # 3,072 tokens of window
  num_blocks: 2113
  block_size: 16
  tiers: [{name: host, num_blocks: 4226, gb_per_s: 25}]
scheduler: {max_num_batched_tokens: 4096}
cost: {kind: constant, step_ms: 10}
checks: full
workload:
  streams:  # two prompts, a second apart, that share 2,000 tokens
    - {count: 2, rate: 1, arrival: constant, prompt_len: 2048, prefix: {length: 2000}, max_tokens: 1}
  requests:
    - {id: running, at_ms: 975, prompt_len: 1040, max_tokens: 10}
