# Breaks refcounts; found by `testbed fuzz` at seed 5.
faults: [beam_prune_leak]
workload:
  requests:
    - {id: f, prompt_len: 29, max_tokens: 3, beam_width: 3}
checks: full
