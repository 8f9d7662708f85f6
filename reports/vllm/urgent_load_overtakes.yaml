# After the reset, the host has 1,024 of 1,100 tokens, and 256 of a later, more urgent prompt's 700.
# Requests of one id share their first tokens. Control: scheduler_reserve_full_isl, the default.
engine: {kind: vllm, args: {scheduler_reserve_full_isl: false}}
pool: {num_blocks: 96, tiers: [{name: host, num_blocks: 1000, gb_per_s: 10}]}
scheduler: {policy: priority, preemption: lowest_priority}
cost: {kind: constant, step_ms: 10}
workload:
  requests:
    - {id: a, prompt_len: 1025, max_tokens: 1}
    - {id: b, at_ms: 400, prompt_len: 257, max_tokens: 1}
    - {id: a, at_ms: 1000, prompt_len: 1100, max_tokens: 1}
    - {id: b, at_ms: 1001, prompt_len: 700, max_tokens: 1, priority: -1}
events:
  - {at_ms: 900, reset_cache: idle}
checks: full
