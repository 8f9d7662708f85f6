"""Everything that imports a peer: vLLM, SGLang, FlashInfer and the warpers of transformers."""
