# After the reset, the host has 1,792 of one prompt's 2,048 tokens, and 384 of another's 385.
# Control: 400 blocks.
engine: {kind: vllm}
model: {kv_groups: [full, {window: 128}]}
pool: {num_blocks: 170, tiers: [{name: host, num_blocks: 1000, latency_ms: 5}]}
scheduler: {max_num_batched_tokens: 256, steps_in_flight: 2}
cost: {kind: constant, step_ms: 10}
workload:
  trace: {path: load_reserves_no_window.jsonl, hash_block_size: 128}
events:
  - {at_ms: 900, reset_cache: idle}
checks: full
