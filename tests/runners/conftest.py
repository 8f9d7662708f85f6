import pytest

COMMON = {
    "vocab_size": 64,
    "initializer_range": 0.4,
    "bos_token_id": 1,
    "eos_token_id": [2, 5, 9, 20],
}
CONFIGS = {
    "gpt2": {"n_embd": 32, "n_layer": 2, "n_head": 4, "scale_attn_by_inverse_layer_idx": True},
    "llama": {
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
    },
}


@pytest.fixture
def fast_backend(backend):
    if backend == "numba-cuda" and not backend.real:
        pytest.skip("too slow in Numba's simulator, which runs the short tests")
    return backend


@pytest.fixture(scope="session", params=list(CONFIGS))
def folder(request, tmp_path_factory):
    """A tiny Hugging Face model of each family, with random weights."""
    transformers = pytest.importorskip("transformers")
    transformers.set_seed(0)
    pytest.importorskip("torch").set_num_threads(1)  # its threads spin on a busy machine
    config = transformers.AutoConfig.for_model(request.param, **COMMON, **CONFIGS[request.param])
    path = tmp_path_factory.mktemp(request.param)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(path)
    return str(path)
