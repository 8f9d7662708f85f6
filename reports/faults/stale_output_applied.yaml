# Breaks emitted_equals_sampled; found by `testbed fuzz` at seed 5.
pool: {block_size: 1, num_blocks: 1}
scheduler: {steps_in_flight: 2}
faults: [stale_output_applied]
workload:
  requests:
    - {id: d, prompt_len: 1, max_tokens: 2}
checks: full
