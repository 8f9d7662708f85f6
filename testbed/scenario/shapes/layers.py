"""From a config to a model's shape, layer by layer."""

import re

from testbed.scenario.shapes import mixers
from testbed.scenario.shapes.config import MOST_LAYERS, Config
from testbed.scenario.shapes.families import FAMILIES, Family, Moe
from testbed.scenario.shapes.patterns import BOTH, FULL, RECURRENT, SLIDING
from testbed.scenario.shapes.shape import Experts, ModelShape

_MIXERS = {
    **dict.fromkeys(("full_attention", "attention", "*"), FULL),
    **dict.fromkeys(("indexed_attention", "deepseek_sparse_attention"), FULL),
    **dict.fromkeys(("sliding_attention", "chunked_attention"), SLIDING),
    **dict.fromkeys(("linear_attention", "mamba", "conv", "M"), RECURRENT),
}
_NEVER_MODELLED = {
    "compress_ratios": "compressed KV",
    "compress_rates": "compressed KV",
    "sparse_attention_config": "block-sparse attention",
    "cross_attention_layers": "cross-attention",
    "add_cross_attention": "cross-attention",
    "is_encoder_decoder": "an encoder",
    "use_cla": "KV that layers share",
}
# Each changes the weights or the KV of some family. In one that does not use it, it is a sign
# of custom code.
_STRUCTURAL = (
    "num_experts",
    "num_shared_experts",
    "shared_expert_intermediate_size",
    "shared_intermediate_size",
    "moe_latent_size",
    "kv_lora_rank",
    "index_topk",
    "num_kv_shared_layers",
    "num_kv_heads",
    "multi_query",
    "multi_query_attention",
    "num_attention_heads_per_layer",
    "num_key_value_heads_per_layer",
    "per_layer_config",
    "block_configs",
    "hybrid_override_pattern",
    "linear_attn_config",
    "mamba_d_state",
    "full_attention_interval",
)
# Experts are most of a model's weights, and a new model often gives one of their sizes a new name.
_EXPERT_SIZE = re.compile(r"(expert|moe).*(hidden|intermediate|latent|dim|width)")


def read_shape(config: Config) -> ModelShape:
    for key, what in _NEVER_MODELLED.items():
        if config.get(key):
            config.refuse(key, f"asks for {what}, which is not modelled")
    name = config.get("model_type")
    family = FAMILIES["olmo"] if name is None else FAMILIES.get(str(name))  # plain dense layers
    if family is None:
        hint = "if its layers are those of another family, name that one in a copy of the file"
        config.refuse("model_type", f"{name!r:.60} is not modelled; {hint}")
    config.defaults = family.defaults
    stack = _Stack(config, family)
    if name == "nemotron_h":
        stack.add_single_blocks()
    elif name == "nemotron-nas":
        stack.add_searched_layers()
    else:
        stack.add_layers()
    stack.add_embeddings()
    for key in filter(config.is_unread, _STRUCTURAL):
        config.refuse(key, f"is not modelled for model_type {name!r}")
    return stack.shape


def _context_length(config: Config) -> int | None:
    """YaRN may be added to a config without raising `max_position_embeddings`."""
    length = config.optional("max_position_embeddings")
    rope = config.get("rope_scaling") or config.get("rope_parameters")
    if length and isinstance(rope, dict) and rope.get("rope_type", rope.get("type")) == "yarn":
        factor, original = rope.get("factor"), rope.get("original_max_position_embeddings", length)
        if isinstance(factor, int | float) and isinstance(original, int) and factor < 1e6:
            return max(length, int(max(factor, 1) * min(original, length)))
    return length


class _Stack:
    def __init__(self, config: Config, family: Family) -> None:
        self.config, self.family = config, family
        self.hidden = config.size("hidden_size")
        self.shape = ModelShape(self.hidden, config.size("vocab_size"), _context_length(config))

    def add_layers(self) -> None:
        """The usual layer: one block that mixes tokens, then an MLP or experts."""
        config, family = self.config, self.family
        layers = self._set_layers("num_hidden_layers", config.size("num_hidden_layers"))
        kinds, sparse = self._by_layer("layer_types"), self._by_layer("mlp_layer_types")
        if kinds and family.recurrent:  # the list overrules these, or has no use for them
            config.allow("full_attention_interval", "linear_attn_config", "mamba_d_state")
        for layer in range(layers):
            self._add_mixer(self._kind(kinds[layer]) if kinds else family.pattern(config, layer))
            if sparse and sparse[layer] not in ("dense", "sparse" if family.moe else "dense"):
                config.refuse(
                    "mlp_layer_types", f"has {sparse[layer]!r:.60}, which is not modelled"
                )
            moe = family.moe
            if moe and (sparse[layer] == "sparse" if sparse else moe.layers(config, layer)):
                self._add_experts(moe)
            else:
                self._add_mlp(family.mlp_width(config, layer))

    def add_single_blocks(self) -> None:
        """Nemotron-H, whose layers are one block each."""
        pattern = self.config.get("hybrid_override_pattern")
        kinds = self.config.listed("layer_types") or (pattern if isinstance(pattern, str) else "")
        self._set_layers("hybrid_override_pattern", len(kinds))
        for kind in kinds:
            if kind in ("moe", "E") and self.family.moe:
                self._add_experts(self.family.moe)
            elif kind in ("mlp", "-"):
                self._add_mlp(self.config.size("intermediate_size"))
            else:
                self._add_mixer(self._kind(kind))
        # They are written out even where no layer uses them.
        self.config.allow("num_experts", "num_shared_experts", "moe_latent_size", "mamba_d_state")

    def add_searched_layers(self) -> None:
        """Llama-Nemotron, in which each block has its own size or is left out."""
        config, hidden = self.config, self.hidden
        heads, size = config.size("num_attention_heads"), mixers.head_size(config)
        blocks = config.listed("block_configs") or []
        self._set_layers("block_configs", len(blocks))
        for entry in blocks:
            layer = config.section("block_configs", entry)
            mixer, mlp = (layer.section(key, layer.get(key)) for key in ("attention", "ffn"))
            for block in (mixer, mlp):
                for key in filter(block.get, ("replace_with_linear", "window_length", "moe")):
                    block.refuse(key, "is not modelled")
            if not mixer.flag("no_op"):
                kv_heads = max(heads // mixer.size("n_heads_in_group"), 1)
                self._add_attention(*mixers.grouped(hidden, heads, kv_heads, size, size))
            if not mlp.flag("no_op"):
                if not isinstance(ratio := mlp.get("ffn_mult"), int | float) or not 0 < ratio < 1e6:
                    mlp.refuse("ffn_mult", "should be a positive number")
                self._add_mlp(-(-int(2 * ratio * hidden / 3) // 256) * 256)

    def add_embeddings(self) -> None:
        config, shape = self.config, self.shape
        if config.optional("word_embed_proj_dim") not in (None, self.hidden):
            config.refuse("word_embed_proj_dim", "other than hidden_size is not modelled")
        if not config.flag("tie_word_embeddings"):
            shape.lookup_weights += shape.head_weights
        if self.family.learned_positions:
            shape.lookup_weights += config.size("max_position_embeddings") * self.hidden
        if width := shape.layers * (config.optional("hidden_size_per_layer_input") or 0):
            shape.lookup_weights += config.size("vocab_size_per_layer_input") * width
            shape.mlp_weights += 3 * self.hidden * width

    def _set_layers(self, key: str, layers: int) -> int:
        if not 1 <= layers <= MOST_LAYERS:
            self.config.refuse(key, f"should give 1 to {MOST_LAYERS:,} layers, not {layers:,}")
        self.shape.layers = layers
        return layers

    def _by_layer(self, key: str) -> list[object] | None:
        values = self.config.listed(key)
        if values is not None and len(values) < self.shape.layers:
            self.config.refuse(key, f"has {len(values)} entries for {self.shape.layers} layers")
        return values

    def _kind(self, name: object) -> str:
        kind = _MIXERS.get(str(name))
        if kind is None or (kind == RECURRENT and not self.family.recurrent):
            self.config.refuse("layer_types", f"has {name!r:.60}, which is not modelled")
        return kind

    def _add_mixer(self, kind: str) -> None:
        config, family, shape = self.config, self.family, self.shape
        if family.recurrent and kind in (RECURRENT, BOTH):
            recurrent = family.recurrent(config)
            shape.blocks += 1
            shape.mixer_weights += recurrent.weights
            shape.state_bytes += recurrent.state_bytes
        if kind != RECURRENT:
            weights, kept = family.attention(config, len(shape.attention), kind == SLIDING)
            window = config.count(family.window) if kind == SLIDING else 0
            if 0 < window < (shape.context_length or window + 1):
                kept = kept._replace(window=window)
            self._add_attention(weights, kept)

    def _add_attention(self, weights: int, kept: mixers.Attention) -> None:
        self.shape.blocks += 1
        self.shape.mixer_weights += weights
        self.shape.attention.append(kept)

    def _add_mlp(self, width: int) -> None:
        self.shape.blocks += width > 0
        self.shape.mlp_weights += self.family.mlp_matrices * self.hidden * width

    def _add_experts(self, moe: Moe) -> None:
        config, shape, matrices = self.config, self.shape, self.family.mlp_matrices
        total, active = config.size("num_experts"), config.size("num_experts_per_tok")
        if active > total:
            config.refuse("num_experts_per_tok", f"is {active}, of only {total} experts")
        width = config.size(moe.width)
        shared = config.count(moe.shared_width) if moe.shared_width else 0
        shared += config.count(moe.shared_count) * width if moe.shared_count else 0
        latent = config.optional("moe_latent_size") or 0  # the experts work on a narrower input
        for key, size in config.unread().items() if not shape.expert_layers else ():
            if _EXPERT_SIZE.search(key) and config.whole(key, size) not in (width, shared):
                config.refuse(key, "is not modelled for this model_type")
        shape.blocks += 1
        shape.expert_layers += 1
        shape.experts = Experts(total, active, matrices * (latent or self.hidden) * width)
        shape.mlp_weights += self.hidden * (matrices * shared + total + 2 * latent)
