description: A prefill that waits between chunks has the window pool, and a decode is aborted for it
engine: {kind: sglang, args: {swa_full_tokens_ratio: 0.1}}
model: {kv_groups: [full, {window: 1024}]}
pool: {num_blocks: 8977, block_size: 16, prefix_cache: false}  # 13,056 tokens of window
scheduler: {max_num_batched_tokens: 8192, steps_in_flight: 2}
checks: full
workload:
  requests:
    - {id: aborted, prompt_len: 200, max_tokens: 100}
    - {id: long, at_ms: 10, prompt_len: 20000, max_tokens: 1}
