# Two prompts of one step hit a Mamba state at token 96, and share all of their first block.
# Control: a prefix_match_unit of 512.
engine: {kind: vllm, args: {prefix_match_unit: 16}}
model: {kv_groups: [full, mamba]}
pool: {block_size: 512, num_blocks: 1000}
workload:
  trace: {path: chained_copies.jsonl, hash_block_size: 512}
checks: full
