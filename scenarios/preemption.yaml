# Two requests that outgrow five blocks together. The later one is preempted and recomputed.
# Look at `preemptions`, and at `token_digest`: it is the same with --set pool.num_blocks=100.
pool: {num_blocks: 5, block_size: 16}
cost: {kind: constant, step_ms: 10}
checks: full
workload:
  requests:
    - {id: a, prompt_len: 16, max_tokens: 40}
    - {id: b, prompt_len: 16, max_tokens: 40}
    - {id: too-long, at_ms: 900, prompt_len: 100, max_tokens: 1}
    - {id: outgrows, at_ms: 900, prompt_len: 64, max_tokens: 40}
expect:
  requests:
    a: {outcome: length, preemptions: 0}
    b: {outcome: length, preemptions: 1}
    too-long: {outcome: rejected}
    outgrows: {outcome: error, output_tokens: 17}
