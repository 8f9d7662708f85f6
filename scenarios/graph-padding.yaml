# Decode batches shrink and grow between the padded sizes. On a GPU each size is a captured CUDA
# graph. Both digests are the same with --set 'scheduler.graph_sizes=[]'.
scheduler: {graph_sizes: [2, 4, 8]}
cost: {kind: constant, step_ms: 10}
sampling: {top_k: 50, top_p: 0.9}
workload:
  streams:
    - {rate: 30, count: 24, prompt_len: {min: 4, max: 40}, max_tokens: {min: 2, max: 30}}
expect:
  summary: {outcomes.length: 24}
