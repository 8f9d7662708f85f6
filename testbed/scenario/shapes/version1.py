"""A config as scenarios of `version: 1` read it, so that their runs replay.

Every layer is taken to be the same, with full attention and 16-bit weights.
"""

from typing import NamedTuple

from testbed.scenario.shapes.config import Config

_UNGATED = {"gpt2", "gpt_neox", "gptj", "opt", "bloom", "falcon", "phi", "starcoder2"}


class UniformShape(NamedTuple):
    layers: int
    hidden: int
    heads: int
    kv_heads: int
    head_size: int
    mlp_size: int
    vocab_size: int
    mlp_matrices: int = 3  # 2 without a gate
    experts: int = 1
    active_experts: int = 1
    item_bytes: int = 2

    @property
    def kv_bytes_per_token(self) -> int:
        return 2 * self.layers * self.kv_heads * self.head_size * self.item_bytes

    def layer_weights(self, experts: int) -> int:
        """The weights of all layers, with this many experts in each."""
        attention = 2 * self.hidden * self.head_size * (self.heads + self.kv_heads)
        return self.layers * (attention + experts * self.mlp_matrices * self.hidden * self.mlp_size)


def read_uniform_shape(config: Config) -> UniformShape:
    given = config.outer | config.data

    def size(*keys: str, default: int | None = None) -> int:
        value = next((given[key] for key in keys if given.get(key) is not None), default)
        return config.whole(keys[0], value)

    if given.get("kv_lora_rank"):
        config.refuse("kv_lora_rank", "asks for latent attention, which needs `version: 2`")
    hidden, heads = size("hidden_size", "n_embd", "d_model"), size("num_attention_heads", "n_head")
    widths = ("moe_intermediate_size", "intermediate_size", "n_inner", "ffn_dim")
    return UniformShape(
        layers=size("num_hidden_layers", "n_layer"),
        hidden=hidden,
        heads=heads,
        kv_heads=size("num_key_value_heads", default=1 if given.get("multi_query") else heads),
        head_size=size("head_dim", default=hidden // heads),
        mlp_size=size(*widths, default=4 * hidden),
        vocab_size=size("vocab_size"),
        mlp_matrices=2 if str(given.get("model_type")) in _UNGATED else 3,
        experts=size("num_local_experts", "num_experts", default=1),
        active_experts=size("num_experts_per_tok", default=1),
    )
