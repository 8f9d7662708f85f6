# Two prompts take turns in a device pool with room for one. The second time, each comes up from
# below: look at `cached_tokens_by_tier`. The host has lost the tail of `a`, which storage supplies,
# and the load of `b` fails, so that it is computed again.
pool:
  num_blocks: 5
  tiers:
    - {name: host, num_blocks: 7, latency_ms: 1}
    - {name: storage, num_blocks: 100, latency_ms: 5}
cost: {kind: constant, step_ms: 10}
checks: full
workload:
  requests:
    - {id: a, at_ms: 0, prompt_len: 70, max_tokens: 2}
    - {id: b, at_ms: 100, prompt_len: 70, max_tokens: 2}
    - {id: a, at_ms: 200, prompt_len: 70, max_tokens: 2}
    - {id: b, at_ms: 300, prompt_len: 70, max_tokens: 2}
events:
  - {at_ms: 300, fail_transfer: b}
expect:
  summary: {cached_tokens_by_tier.host: 48, cached_tokens_by_tier.storage: 16}
  requests:
    a: [{cached_tokens: 0}, {cached_tokens: 64, first_token_ms: 215}]
    b: [{cached_tokens: 0}, {cached_tokens: 0, outcome: length}]
