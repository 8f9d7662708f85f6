# A short request holds two blocks when the first prompt comes again. Control: 6 blocks.
engine:
  kind: vllm
  args: {kv_transfer_config: {kv_connector_extra_config: {sync_load_budget_bytes: 1000000000}}}
model: {kv_groups: [full, mamba]}
pool: {block_size: 256, num_blocks: 5, tiers: [{name: host, num_blocks: 100}]}
cost: {kind: constant, step_ms: 10}
workload:
  trace: {path: mamba_load_overdraws_pool.jsonl, hash_block_size: 256}
events:
  - {at_ms: 900, reset_cache: idle}
checks: full
