version: 1
description: A little of everything, kept to show that old run folders still load and replay
seed: 7
model: {permute_logits: false, kind: synthetic, vocab_size: 256, end_rate: 0.0}
pool: {num_blocks: 14, block_size: 16, prefix_cache: true, eviction: lru, hash_bits: 64}
scheduler:
  max_num_seqs: 256
  max_num_batched_tokens: 64
  policy: fcfs
  preemption: last_admitted
  graph_sizes: []
cost: {kind: roofline, gpu: h100, model: llama-3.1-8b, tensor_parallel: 1, compute_efficiency: 0.7, memory_efficiency: 0.8, overhead_ms: 0.5}
sampling:
  temperature: 0.8
  top_k: 50
  top_p: 0.9
  min_p: 0.0
  filter_order: top_k_first
  algorithm: inverse_cdf
  top_logprobs: 0
  logit_bias: {}
  repetition_penalty: 1.0
  presence_penalty: 0.0
  frequency_penalty: 0.0
  no_repeat_ngram_size: 0
  min_tokens: 0
delays: {tokenize_ms: 0.0, tokenize_ms_per_token: 0.0, submit_ms: 0.0, abort_ms: 0.0, disconnect_ms: 0.0, output_ms: 0.0}
streaming: {interval: 4, save_chunks: true}
thinking: {}
dispatch: {workers: 0}
replicas:
  count: 1
  prefill: 0
  router: round_robin
  transfer: {latency_ms: 0.0, failure_rate: 0.0}
goodput: {ttft_ms: 50.0}
faults: []
checks: cheap
events:
  - {at_ms: 135.0, abort: a}
workload:
  trace: {path: workload.parquet, hash_block_size: 16}
  streams:
    - mix:
        - sampling: {temperature: 0.0}
        - sampling: {min_p: 0.05}
      rate: 50.0
      count: 6
      arrival: gamma
      cv: 2.0
      prompt_len: {kind: lognormal, mean: 40.0, std: 20.0}
      max_tokens: {min: 4, max: 24}
      prefix: {length: 16}
  requests:
    - n: 3
      sampling: {seed: 1}
      id: a
      prompt_len: 48
      max_tokens: 40
    - timeout_ms: 900.0
      beam_width: 4
      id: b
      at_ms: 5.0
      prompt: [5, 9, 2]
      max_tokens: 8
