# One prompt three times. The second request finds its full blocks cached, and the third does not,
# because it has another `cache_salt`. Look at `cached_tokens`.
pool: {block_size: 4}
cost: {kind: constant, step_ms: 10}
workload:
  requests:
    - {id: first, prompt: &prompt [1, 2, 3, 4, 5, 6, 7, 8, 9, 10]}
    - {id: second, at_ms: 500, prompt: *prompt}
    - {id: salted, at_ms: 500, prompt: *prompt, cache_salt: tenant-2}
expect:
  requests:
    first: {cached_tokens: 0}
    second: {cached_tokens: 8}
    salted: {cached_tokens: 0}
