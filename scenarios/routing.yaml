# Sixteen long system prompts over four replicas, each of which can cache only a few of them.
# Look at `cached_tokens`, and compare --set replicas.router=round_robin (with --set expect=null).
model: {kind: lengths}
pool: {num_blocks: 500}
replicas: {count: 4, router: prefix_aware}
workload:
  streams:
    - rate: 40
      count: 1000
      prompt_len: 1100
      max_tokens: 20
      prefix: {length: 1024, groups: 16}
expect:
  summary: {outcomes.length: 1000, cached_tokens: {min: 800000}}
