# Breaks stops_as_alone; found by `testbed fuzz` at seed 5.
model: {vocab_size: 2}
faults: [stop_ids_container]
workload:
  requests:
    - {id: a, prompt_len: 1, max_tokens: 1, stop_token_ids: [0], stop_container: tuple}
checks: full
