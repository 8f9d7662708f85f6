# The replica that sends the sixth chunk crashes. Its request has a retry, and finishes on the
# other replica. Look at `replica` and `attempts`.
cost: {kind: constant, step_ms: 10}
replicas: {count: 2}
streaming: {crash_after: 6}
checks: full
workload:
  requests:
    - {id: a, prompt_len: 16, max_tokens: 10, retries: 1}
expect:
  summary: {counters.replica_died: 1}
  requests:
    a: {outcome: length, attempts: 2, replica: 1, finish_ms: 160}
