# The least pool with which vLLM starts. Control: 26 blocks.
engine: {kind: vllm, args: {speculative_config: {method: eagle}}}
model: {kv_groups: [{window: 128}]}
pool: {num_blocks: 25}
scheduler: {max_num_batched_tokens: 257, max_model_len: 4096}
speculative: {draft_tokens: 3, acceptance: 0.7}
workload:
  requests:
    - {id: a, prompt_len: 4000, max_tokens: 2}
checks: full
