# The decode replica loads all 143 tokens. Control: a prompt_len of 144.
engine: {kind: vllm}
model: {kv_groups: [full, {window: 128}]}
replicas: {prefill: 1}
workload:
  requests:
    - {id: a, prompt_len: 143, max_tokens: 2}
checks: full
