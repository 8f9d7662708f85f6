# Breaks refcounts; found by `testbed fuzz` at seed 3.
faults: [beam_prune_leak]
workload:
  requests:
    - {id: d, prompt_len: 16, max_tokens: 3, beam_width: 3}
checks: full
