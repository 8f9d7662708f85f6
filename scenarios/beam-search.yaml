# Two beam searches in a pool that cannot hold both to the end. One is preempted as a whole, and
# still returns the beams of its run alone, which `checks: full` compares. Look at `score`.
model: {end_token: 0, end_rate: 0.02}
pool: {num_blocks: 20, block_size: 4}
cost: {kind: constant, step_ms: 10}
checks: full
workload:
  requests:
    - {id: a, prompt_len: 18, max_tokens: 20, beam_width: 4, n: 2, length_penalty: 2}
    - {id: b, prompt_len: 18, max_tokens: 20, beam_width: 4, n: 2, early_stopping: never}
expect:
  summary: {counters.beam_resumed: {min: 1}, outcomes.error: 0}
