description: A cache hit keeps the second turn of a session out of an idle server
engine: {kind: sglang, args: {swa_full_tokens_ratio: 0.5}}
model: {kv_groups: [full, {window: 1024}]}
pool: {num_blocks: 1650, block_size: 16}  # 17,600 tokens of full attention, and 8,800 of window
scheduler: {max_num_batched_tokens: 8192}
workload:
  streams:
    - {count: 1, rate: 1, turns: 2, prompt_len: 8000, max_tokens: 1}
