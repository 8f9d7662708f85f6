# Breaks cached_block_holds_its_key; found by `testbed fuzz` at seed 40.
pool: {block_size: 1}
scheduler: {steps_in_flight: 2}
speculative: {draft_tokens: 1, method: ngram}
faults: [rejected_draft_cached]
workload:
  requests:
    - {id: a, prompt_len: 1, max_tokens: 2}
checks: full
