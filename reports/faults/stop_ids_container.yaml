# Breaks stops_as_alone; found by `testbed fuzz` at seed 20.
model: {vocab_size: 3}
faults: [stop_ids_container]
workload:
  requests:
    - {id: c, prompt_len: 1, max_tokens: 1, stop_token_ids: [2], stop_container: tuple, sampling: {temperature: 0}}
checks: full
