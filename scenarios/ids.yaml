# The rules for ids. Look at `outcome` and `reason`: a batch with a repeated id is rejected whole,
# `r` is rejected because its child `r_1` is live, and `b` is accepted when it comes again alone.
cost: {kind: constant, step_ms: 10}
checks: full
workload:
  requests:
    - {id: a, batch: one, prompt_len: 16}
    - {id: b, batch: one, prompt_len: 16}
    - {id: a, batch: one, prompt_len: 16}
    - {id: b, at_ms: 5, prompt_len: 16}
    - {id: r_1, prompt_len: 16}
    - {id: r, at_ms: 5, prompt_len: 16, n: 2}
expect:
  requests:
    a: {outcome: rejected}
    b: [{outcome: rejected}, {outcome: length}]
    r_1: {outcome: length}
    r: {outcome: rejected, reason: the id r_1 is in use}
