description: A request that is aborted and then retracted is prefilled again, to its end
engine: {kind: sglang}
pool: {num_blocks: 800, block_size: 16}
scheduler: {max_num_batched_tokens: 2048}
cost: {kind: constant, step_ms: 100}
checks: full
workload:
  requests:
    - {id: a, prompt_len: 12000, max_tokens: 10, abort_after_ms: 50}
events:
  - {at_ms: 60, reset_cache: preempt}
