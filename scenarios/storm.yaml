# 100,000 requests over two replicas with small pools, a third of them aborted at a random moment:
# while tokenized, on the wire, in the queue, preempted or in a step. No request is quick enough to
# escape its abort. Look at `leaked_blocks`, `open_requests` and `counters`.
seed: 5
pool: {num_blocks: 330, block_size: 8}
scheduler: {max_num_seqs: 128}
cost: {kind: constant, step_ms: 10}
replicas: {count: 2, router: least_loaded}
delays: {tokenize_ms: 3, submit_ms: 2, abort_ms: 5}
sampling: {top_k: 50, top_p: 0.9}
workload:
  streams:
    - name: storm
      rate: 1400
      arrival: gamma
      cv: 3
      count: 100000
      prompt_len: {min: 8, max: 48}
      max_tokens: {min: 8, max: 16}
      prefix: {length: 16, groups: 8, share: 0.5}
      aborts: {share: 0.3333, within_ms: 80}
      mix:
        - {weight: 19}
        - {n: 2}
expect:
  summary:
    requests: 100000
    leaked_blocks: 0
    open_requests: 0
    outcomes.aborted: {min: 33000}
    outcomes.error: 0
    preemptions: {min: 1}
