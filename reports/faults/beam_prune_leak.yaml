# Breaks refcounts; found by `testbed fuzz` at seed 1.
pool: {block_size: 1}
faults: [beam_prune_leak]
workload:
  requests:
    - {id: c, prompt_len: 1, max_tokens: 3, beam_width: 2}
checks: full
