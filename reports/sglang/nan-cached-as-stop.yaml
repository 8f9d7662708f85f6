description: The KV of an invalid token is cached under the stop token that replaces it
engine: {kind: sglang}
model: {end_token: 0}
pool: {num_blocks: 1024, block_size: 1}
scheduler: {steps_in_flight: 2}
checks: full
workload:
  requests:
    - {id: a, prompt_len: 100, max_tokens: 10}
events:
  - {at_ms: 0, nan_logits: a}
