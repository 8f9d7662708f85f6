# It preempts itself, and then hits its own state at token 544. Control: no prefix_match_unit.
engine: {kind: vllm, args: {prefix_match_unit: 16}}
model: {kv_groups: [full, mamba]}
pool: {block_size: 256, num_blocks: 5}
scheduler: {steps_in_flight: 2}
workload:
  requests:
    - {id: a, prompt_len: 550, max_tokens: 1}
checks: full
