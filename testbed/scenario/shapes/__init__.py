"""What a model's `config.json` says about its weights and its KV."""
