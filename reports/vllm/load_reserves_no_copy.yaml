# After the reset, the host has 992 tokens of each of two prompts of 1,000. Control: 11 blocks.
engine: {kind: vllm, args: {prefix_match_unit: 16}}
model: {kv_groups: [full, mamba]}
pool: {block_size: 256, num_blocks: 10, tiers: [{name: host, num_blocks: 100, latency_ms: 5}]}
cost: {kind: constant, step_ms: 10}
workload:
  trace: {path: load_reserves_no_copy.jsonl, hash_block_size: 1024}
events:
  - {at_ms: 900, reset_cache: idle}
checks: full
