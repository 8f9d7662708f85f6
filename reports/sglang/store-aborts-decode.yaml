description: The only running request is aborted for lack of memory that a copy to the host has locked
engine: {kind: sglang}
pool: {num_blocks: 4096, block_size: 1, tiers: [{name: host, num_blocks: 8192, gb_per_s: 25}]}
scheduler: {max_num_batched_tokens: 4096}
checks: full
workload:
  requests:
    - {id: ends, prompt_len: 2000, max_tokens: 100}
    - {id: aborted, at_ms: 1, prompt_len: 1898, max_tokens: 110}
