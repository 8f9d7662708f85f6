# `low` is given a chunk, and is then preempted in the same step. Control: fcfs and last_admitted.
engine: {kind: vllm, args: {long_prefill_token_threshold: 32}}
pool: {num_blocks: 14}
scheduler: {max_num_batched_tokens: 64, policy: priority, preemption: lowest_priority}
cost: {kind: constant, step_ms: 10}
workload:
  requests:
    - {id: low, prompt_len: 160, max_tokens: 2, priority: 1}
    - {id: high, at_ms: 10, prompt_len: 80, max_tokens: 1}
checks: full
