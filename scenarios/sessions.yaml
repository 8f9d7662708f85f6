# Chats of four turns from two tenants. A turn's prompt is the last one's prompt and output, and
# then its new tokens. Look at `cached_tokens` by `turn`, and try --set replicas.count=3.
description: Chats of several turns, with think time
model: {kind: lengths}
workload:
  streams:
    - {rate: 2, count: 30, turns: 4, think_ms: 2000, prompt_len: 200, max_tokens: 100, tenant: a}
    - {rate: 1, count: 10, turns: 4, think_ms: 500, prompt_len: 900, max_tokens: 30, tenant: b}
expect:
  summary: {outcomes.length: 160, cache_hit_share: {min: 0.6}}
