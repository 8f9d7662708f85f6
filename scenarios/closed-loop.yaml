# Eight requests are open at all times, as under `vllm bench serve --max-concurrency 8`.
# Each arrival is an earlier request's finish. Try --set workload.streams.0.concurrency=64.
description: A closed loop of eight clients
model: {kind: lengths}
workload:
  streams:
    - {concurrency: 8, count: 80, prompt_len: 1024, max_tokens: 128}
expect:
  summary: {outcomes.length: 80, peak_blocks: {max: 576}}
