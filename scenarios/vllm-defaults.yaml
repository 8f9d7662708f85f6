# The settings with which vLLM 0.35 serves on an H100: async scheduling, 8,192 tokens and 1,024
# sequences a step. Add --trace FILE for your own traffic, or --engine vllm for its own scheduler.
description: Chat traffic under the defaults of vLLM's server
pool: {num_blocks: 28000, block_size: 16, prefix_cache: true}
scheduler: {steps_in_flight: 2, max_num_batched_tokens: 8192, max_num_seqs: 1024}
workload:
  streams:
    - rate: 16
      count: 40
      prompt_len: {kind: lognormal, mean: 1000, std: 900, min: 16, max: 8000}
      max_tokens: {kind: lognormal, mean: 100, std: 80, max: 1000}
expect:
  summary: {outcomes.length: 40, preemptions: 0}
