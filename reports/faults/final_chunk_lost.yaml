# Breaks one_final_chunk; found by `testbed fuzz` at seed 4.
faults: [final_chunk_lost]
workload:
  requests:
    - {id: b, prompt_len: 1, max_tokens: 1}
checks: full
