description: A prefill waits for the window blocks that it holds itself
engine: {kind: sglang, args: {swa_full_tokens_ratio: 0.1}}
model: {kv_groups: [full, {window: 128}]}
pool: {num_blocks: 563, block_size: 256, prefix_cache: false}  # 13,056 tokens of window
scheduler: {max_num_batched_tokens: 8192, steps_in_flight: 2}
workload:
  requests:
    - {id: long, prompt_len: 20000, max_tokens: 1}
