# 10,000 beam searches through a nearly full pool. Updates copy into the blocks that they prune,
# or are refused, and then the group is preempted. Look at `counters` and `leaked_blocks`.
seed: 4
pool: {num_blocks: 600, block_size: 4}
cost: {kind: constant, step_ms: 10}
workload:
  streams:
    - name: beam
      rate: 1500
      count: 10000
      prompt_len: {min: 8, max: 40}
      max_tokens: {min: 2, max: 8}
      prefix: {length: 8, groups: 4, share: 0.5}
      mix:
        - {beam_width: 2}
        - {beam_width: 4}
expect:
  summary:
    outcomes.length: 10000
    leaked_blocks: 0
    peak_blocks: 600
    counters.beam_update_refused: {min: 1}
    counters.beam_update_in_full_pool: {min: 1}
