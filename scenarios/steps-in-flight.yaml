# Each step is planned while the one before it runs. So `late`, which arrives during the first
# step, misses the second too, and `stops` is in one more step after its last token.
# Compare --set scheduler.steps_in_flight=1: the times change, and `token_digest` does not.
pool: {num_blocks: 16}
scheduler: {steps_in_flight: 2}
cost: {kind: constant, step_ms: 10}
checks: full
workload:
  requests:
    - {id: first, prompt_len: 20, max_tokens: 8}
    - {id: stops, prompt_len: 20, stop_token_ids: [7], sampling: {allowed_tokens: [7]}}
    - {id: late, at_ms: 5, prompt_len: 20, max_tokens: 2}
expect:
  summary: {counters.output_dropped: 1}
  requests:
    stops: {outcome: stop, output_tokens: 1}
    late: {first_token_ms: 30}
