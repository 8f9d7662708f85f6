# The model may say only D, E and N, so "END" soon comes. Look at `text`, which has no part of the
# stop, and at `reason`. The other two stop on a token, and on a run of tokens given as a tuple.
cost: {kind: constant, step_ms: 10}
sampling: {allowed_tokens: [68, 69, 78], temperature: 5}
streaming: {save_chunks: true}
checks: full
workload:
  requests:
    - {id: string, prompt: "say END", max_tokens: 200, stop: [END]}
    - {id: token, prompt_len: 16, max_tokens: 200, stop_token_ids: [78], sampling: {min_tokens: 5}}
    - {id: run, prompt_len: 16, max_tokens: 200, stop_sequences: [[68, 68]], stop_container: tuple}
expect:
  summary: {outcomes.stop: 3}
  requests:
    string: {reason: "stop string 'END'"}
    token: {output_tokens: {min: 6}}
