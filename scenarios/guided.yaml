# Three answers held to a JSON schema, a regular expression and a list, while drafts are rejected and
# their grammars roll back. Look at `text`. It needs the `guided` extra, and downloads distilgpt2.
model: {kind: hf, name: distilbert/distilgpt2}
pool: {num_blocks: 64}
sampling: {temperature: 0}
speculative: {draft_tokens: 2, method: ngram}
workload:
  requests:
    - prompt: 'A pet as JSON: {"pet":"dog","legs":4}. Another: '
      max_tokens: 32
      guided:
        json_schema:
          type: object
          properties: {pet: {enum: [cat, hen]}, legs: {type: integer, minimum: 0, maximum: 8}}
          required: [pet, legs]
          additionalProperties: false
    - {prompt: "The year was", max_tokens: 16, guided: {regex: " [12][0-9]{3}"}}
    - {prompt: "Is the sky blue?", max_tokens: 16, guided: {choice: [" Yes", " No"]}}
expect:
  summary: {outcomes: {stop: 3}}
