# A minute of chat traffic on one replica, half of it behind one of four system prompts.
# Replay a real trace in its place with: testbed run chat --trace FILE
description: A minute of chat traffic on one replica
seed: 7
model: {kind: synthetic, vocab_size: 256}
pool: {num_blocks: 28000, block_size: 16, prefix_cache: true}
scheduler: {max_num_seqs: 256, max_num_batched_tokens: 2048}
sampling: {temperature: 0.8, top_k: 50, top_p: 0.9}
workload:
  streams:
    - name: chat
      rate: 16
      count: 1000
      prompt_len: {kind: lognormal, mean: 1000, std: 900, min: 16, max: 8000}
      max_tokens: {kind: lognormal, mean: 200, std: 160, max: 1000}
      prefix: {length: 400, groups: 4, share: 0.5}
