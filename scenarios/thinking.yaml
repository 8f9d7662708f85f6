# The prompt opens a thinking span with "<". After four tokens the budget closes it with "/>",
# whatever the model would have said. Look at `text`.
cost: {kind: constant, step_ms: 10}
thinking: {start_token: 60, end_tokens: [47, 62]}
sampling: {allowed_tokens: [109]}
checks: full
workload:
  requests:
    - {id: a, prompt: "why? <", max_tokens: 8, max_thinking_tokens: 4, detokenize: true}
expect:
  requests:
    a: {text: mmmm/>mm}
