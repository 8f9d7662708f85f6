# Four threads hand out each step's tokens. One request's logits get a NaN, and another's worker
# raises; both end as `error`, and the third is untouched. `digest` is the same with
# --set dispatch.workers=0, and with --set dispatch.interleave_seed=1 in place of the threads.
cost: {kind: constant, step_ms: 10}
dispatch: {workers: 4}
checks: full
workload:
  requests:
    - {id: nan, prompt_len: 16, max_tokens: 10}
    - {id: raises, prompt_len: 16, max_tokens: 10}
    - {id: fine, prompt_len: 16, max_tokens: 10}
events:
  - {at_ms: 25, nan_logits: nan}
  - {at_ms: 45, raise_in_worker: raises}
expect:
  requests:
    nan: {outcome: error, output_tokens: 3}
    raises: {outcome: error, output_tokens: 4}
    fine: {outcome: length}
