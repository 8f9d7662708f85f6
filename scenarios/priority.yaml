# One sequence at a time, and three that wait. Look at `first_token_ms`, and compare
# --set scheduler.policy=fcfs and sjf (with --set expect=null).
scheduler: {max_num_seqs: 1, policy: priority}
cost: {kind: constant, step_ms: 10}
workload:
  requests:
    - {id: batch-job, prompt_len: 16, max_tokens: 20, priority: 2}
    - {id: short, prompt_len: 16, max_tokens: 2, priority: 1}
    - {id: urgent, prompt_len: 16, max_tokens: 10, priority: 0}
expect:
  requests:
    urgent: {first_token_ms: 10}
    short: {first_token_ms: 110}
    batch-job: {first_token_ms: 130}
