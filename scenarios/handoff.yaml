# Replica 1 computes prompts, and replica 0 decodes. Look at `transferred_tokens`: the second
# request finds most of its KV on the decode side already. `aborted` ends during its transfer,
# whose blocks stay held until the write is over, and `unlucky` is tried again after its fails.
pool: {num_blocks: 16}
cost: {kind: constant, step_ms: 10}
replicas: {count: 1, prefill: 1, transfer: {latency_ms: 20}}
checks: full
workload:
  requests:
    - {id: same, prompt_len: 40, max_tokens: 4}
    - {id: same, at_ms: 100, prompt_len: 40, max_tokens: 4}
    - {id: aborted, at_ms: 200, prompt_len: 40, abort_after_ms: 15}
    - {id: unlucky, at_ms: 300, prompt_len: 40, retries: 1}
events:
  - {at_ms: 300, fail_transfer: unlucky}
expect:
  summary: {counters.abort_in_transfer: 1, counters.transfer_failed: 1}
  requests:
    same:
      - {first_token_ms: 10, finish_ms: 60, transferred_tokens: 40, replica: 0}
      - {cached_tokens: 32, transferred_tokens: 8}
    unlucky: {outcome: length, attempts: 2}
