# Both prompts load at once, and the load of `a` fails. Control: without the event.
engine: {kind: vllm, args: {kv_transfer_config: {kv_load_failure_policy: recompute}}}
model: {kv_groups: [full, {window: 128}]}
pool: {num_blocks: 130}
replicas: {prefill: 1, prefill_settings: {num_blocks: 1000}, transfer: {latency_ms: 50}}
cost: {kind: constant, step_ms: 10}
workload:
  requests:
    - {id: a, prompt_len: 1000, max_tokens: 2}
    - {id: b, prompt_len: 100, max_tokens: 2}
events:
  - {at_ms: 0, fail_transfer: a}
checks: full
