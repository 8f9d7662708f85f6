# A step has as many tokens as a block. Control: 513 tokens a step.
engine: {kind: vllm, args: {speculative_config: {method: draft_model}}}
model: {kv_groups: [full, mamba]}
pool: {block_size: 512, num_blocks: 100}
scheduler: {max_num_batched_tokens: 512}
speculative: {draft_tokens: 3, acceptance: 0.7}
workload:
  requests:
    - {id: a, prompt_len: 2000, max_tokens: 2}
checks: full
