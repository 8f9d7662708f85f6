# Full attention beside a window of 32 tokens, in one pool. Look at `peak_blocks`: the window's
# group gives its blocks back as the request runs, where a second full group would bring it to 20.
model: {kv_groups: [full, {window: 32}]}
pool: {num_blocks: 32}
cost: {kind: constant, step_ms: 10}
checks: full
workload:
  requests:
    - {id: a, prompt_len: 40, max_tokens: 120}
    - {id: a, at_ms: 2000, prompt_len: 40, max_tokens: 1}
expect:
  summary: {peak_blocks: 13, cached_tokens: 32}
