# Four samples of one prompt. It is computed once, and its three full blocks are shared:
# look at `peak_blocks`, which would be 16 without the fork. Aborting `r_2` ends only that sample.
cost: {kind: constant, step_ms: 10}
checks: full
workload:
  requests:
    - {id: r, prompt_len: 50, max_tokens: 10, n: 4, sampling: {seed: 1}}
events:
  - {at_ms: 35, abort: r_2}
expect:
  summary: {peak_blocks: 7, prompt_tokens: 50}
  requests:
    r: {first_token_ms: 10}
