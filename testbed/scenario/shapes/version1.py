"""A config as scenarios of `version: 1` read it, so that their runs replay.

Every layer is taken to be the same, with full attention and 16-bit weights.
"""

from typing import NamedTuple

from testbed.scenario.shapes.config import Config

_UNGATED = {"gpt2", "gpt_neox", "gptj", "opt", "bloom", "falcon", "phi", "starcoder2"}


class UniformShape(NamedTuple):
    layers: int
    layer_weights: int
    active_layer_weights: int
    head_weights: int
    kv_bytes_per_token: int
    pair_flops: int  # of attention, for a token and one of its context


def read_uniform_shape(config: Config) -> UniformShape:
    given = config.outer | config.data

    def size(*keys: str, default: int | None = None) -> int:
        value = next((given[key] for key in keys if given.get(key) is not None), default)
        return config.whole(keys[0], value)

    if given.get("kv_lora_rank"):
        config.refuse("kv_lora_rank", "asks for latent attention, which needs `version: 2`")
    layers = size("num_hidden_layers", "n_layer")
    hidden, heads = size("hidden_size", "n_embd", "d_model"), size("num_attention_heads", "n_head")
    kv_heads = size("num_key_value_heads", default=1 if given.get("multi_query") else heads)
    head_size = size("head_dim", default=hidden // heads)
    widths = ("moe_intermediate_size", "intermediate_size", "n_inner", "ffn_dim")
    matrices = 2 if str(given.get("model_type")) in _UNGATED else 3
    mlp = matrices * hidden * size(*widths, default=4 * hidden)
    attention = 2 * hidden * head_size * (heads + kv_heads)
    return UniformShape(
        layers,
        layers * (attention + size("num_local_experts", "num_experts", default=1) * mlp),
        layers * (attention + size("num_experts_per_tok", default=1) * mlp),
        hidden * size("vocab_size"),
        4 * layers * kv_heads * head_size,
        4 * layers * heads * head_size,
    )
