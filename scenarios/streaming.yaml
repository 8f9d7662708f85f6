# Run it with --out and look at chunks.parquet. `streamed` gets its first token at once, then four
# at a time with their logprobs; `whole` and `vector` get one final chunk. `itl_ms` is what they saw.
cost: {kind: constant, step_ms: 10}
streaming: {interval: 4, save_chunks: true}
delays: {output_ms: 2}
checks: full
workload:
  requests:
    - {id: streamed, prompt_len: 16, max_tokens: 13, sampling: {logprobs: raw}}
    - {id: whole, prompt_len: 16, max_tokens: 13, stream: false}
    - {id: vector, prompt_len: 16, embedding: true}
expect:
  summary: {itl_ms.mean: 40}
  requests:
    streamed: {first_token_ms: 12}
    vector: {outcome: stop, output_tokens: 0, finish_ms: 12}
