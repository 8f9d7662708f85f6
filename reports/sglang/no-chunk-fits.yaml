description: A hit and the reserve for the output leave no page for a chunk
engine: {kind: sglang, args: {swa_full_tokens_ratio: 0.1}}
model: {kv_groups: [full, {window: 1024}], end_token: 0, end_rate: 0.1}
pool: {num_blocks: 1410, block_size: 16}  # 20,512 tokens of full attention, and 2,048 of window
workload:
  streams:
    - {count: 1, rate: 1, turns: 2, prompt_len: 2048, max_tokens: 1024}
