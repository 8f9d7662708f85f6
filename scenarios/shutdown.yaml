# A drain lets `short` finish and turns `late` away. The cancel that follows ends `long`.
cost: {kind: constant, step_ms: 10}
checks: full
workload:
  requests:
    - {id: short, prompt_len: 16, max_tokens: 5}
    - {id: long, prompt_len: 16, max_tokens: 500}
    - {id: late, at_ms: 30, prompt_len: 16}
events:
  - {at_ms: 25, shutdown: drain}
  - {at_ms: 105, shutdown: cancel}
expect:
  requests:
    short: {outcome: length}
    late: {outcome: rejected}
    long: {outcome: aborted, output_tokens: 10}
