"""The weights and the state of each kind of layer that mixes tokens."""

from testbed.scenario.shapes.config import Config
from testbed.scenario.shapes.shape import Attention, Indexer, Recurrent

Mixer = tuple[int, Attention]  # its weights, and what it keeps


def head_size(config: Config) -> int:
    heads = config.size("num_attention_heads")
    return config.optional("head_dim") or max(config.size("hidden_size") // heads, 1)


def grouped(hidden: int, heads: int, kv_heads: int, key_size: int, value_size: int) -> Mixer:
    pair = key_size + value_size
    return hidden * (heads + kv_heads) * pair, Attention(heads, kv_heads, pair, pair, pair)


def attention(config: Config, layer: int, sliding: bool) -> Mixer:
    heads, size = config.size("num_attention_heads"), head_size(config)
    kv_heads = config.size("num_key_value_heads", if_null=heads)
    return grouped(config.size("hidden_size"), heads, kv_heads, size, size)


def gated_attention(config: Config, layer: int, sliding: bool) -> Mixer:
    weights, kept = attention(config, layer, sliding)
    return weights + config.size("hidden_size") * kept.heads * head_size(config), kept


def multi_query_attention(config: Config, layer: int, sliding: bool) -> Mixer:
    """Falcon's and StarCoder's, whose own keys overrule `num_key_value_heads`."""
    kv_heads = heads = config.size("num_attention_heads")
    groups, one_for_all = config.optional("num_kv_heads"), config.flag("multi_query")
    if config.flag("new_decoder_architecture"):
        kv_heads = groups or heads
    elif one_for_all:
        kv_heads = 1
    size = head_size(config)
    return grouped(config.size("hidden_size"), heads, kv_heads, size, size)


def mimo_attention(config: Config, layer: int, sliding: bool) -> Mixer:
    heads, kv_heads = config.size("num_attention_heads"), config.size("num_key_value_heads")
    if sliding:
        kv_heads = config.optional("swa_num_key_value_heads") or 2 * kv_heads
    sizes = config.size("head_dim"), config.size("v_head_dim")
    return grouped(config.size("hidden_size"), heads, kv_heads, *sizes)


def laguna_attention(config: Config, layer: int, sliding: bool) -> Mixer:
    """Layers differ in their number of heads, and each head or each value has a gate."""
    hidden, heads = config.size("hidden_size"), config.size("num_attention_heads")
    if by_layer := config.listed("num_attention_heads_per_layer"):
        heads = config.whole("num_attention_heads_per_layer", by_layer[layer % len(by_layer)])
    size = head_size(config)
    weights, kept = grouped(hidden, heads, config.size("num_key_value_heads"), size, size)
    gates = 1 if config.get("gating") in (True, "per-head") else size
    return weights + hidden * heads * gates, kept


def step_attention(config: Config, layer: int, sliding: bool) -> Mixer:
    """Layers with a window have more heads."""
    hidden, heads = config.size("hidden_size"), config.size("num_attention_heads")
    config.allow("per_layer_config")  # transformers saves `num_sliding_attention_heads` there too
    if sliding:
        own = config.section("attention_other_setting", config.get("attention_other_setting") or {})
        stated = config.optional("num_sliding_attention_heads")
        heads = stated or own.optional("num_attention_heads") or heads
    size = head_size(config)
    weights, kept = grouped(hidden, heads, config.size("num_key_value_heads"), size, size)
    return weights + hidden * heads, kept


def gemma4_attention(config: Config, layer: int, sliding: bool) -> Mixer:
    """Full layers have wider heads, and the last layers may read the KV of earlier ones."""
    hidden, heads = config.size("hidden_size"), config.size("num_attention_heads")
    kv_heads, size = config.size("num_key_value_heads"), config.size("head_dim")
    keys_are_values = config.flag("attention_k_eq_v") and not sliding
    if (by_layer := config.get("per_layer_config")) is not None:
        entries = config.section("per_layer_config", by_layer).data.items()
        entry: object = next((e for name, e in entries if name.lstrip("0") == str(layer or "")), {})
        own = config.section("per_layer_config", entry)
        for key in own.data.keys() - {"head_dim", "num_key_value_heads"}:
            own.refuse(key, "is not modelled")
        size = own.optional("head_dim") or size
        kv_heads = own.optional("num_key_value_heads") or kv_heads
    elif not sliding:
        size = config.size("global_head_dim")
        kv_heads = (keys_are_values and config.optional("num_global_key_value_heads")) or kv_heads
    owns_kv = layer < config.size("num_hidden_layers") - config.count("num_kv_shared_layers")
    unused_projections = int(keys_are_values) if owns_kv else 2
    weights, kept = grouped(hidden, heads, kv_heads, size, size)
    return weights - unused_projections * hidden * kv_heads * size, kept._replace(owns_kv=owns_kv)


def latent_attention(config: Config, layer: int, sliding: bool) -> Mixer:
    """All heads share one compressed vector a token, which every GPU therefore keeps."""
    hidden, heads = config.size("hidden_size"), config.size("num_attention_heads")
    rank, query_rank = config.size("kv_lora_rank"), config.count("q_lora_rank")
    rotary, plain = config.size("qk_rope_head_dim"), config.size("qk_nope_head_dim")
    value, queries = config.size("v_head_dim"), heads * (plain + rotary)
    weights = query_rank * (hidden + queries) if query_rank else hidden * queries
    weights += hidden * (rank + rotary) + rank * heads * (plain + value) + heads * value * hidden
    weights += hidden * heads * value * config.flag("mla_use_output_gate")
    return weights, Attention(heads, 1, rank + rotary, 2 * rank + rotary, plain + rotary + value)


def sparse_attention(config: Config, layer: int, sliding: bool) -> Mixer:
    """DeepSeek's: latent attention over the tokens that an indexer picks."""
    weights, kept = latent_attention(config, layer, sliding)
    # A query reads other tokens than its neighbour, so a prefill cannot expand the KV once.
    kept = kept._replace(top_k=config.size("index_topk"), prefill_products=kept.decode_products)
    if _reuses_index(config, layer):
        return weights, kept
    heads, size = config.size("index_n_heads"), config.size("index_head_dim")
    weights += config.size("q_lora_rank") * heads * size
    weights += config.size("hidden_size") * (size + heads)
    return weights, kept._replace(indexer=Indexer(heads, size))


def _reuses_index(config: Config, layer: int) -> bool:
    if kinds := config.listed("indexer_types") or str(config.get("index_topk_pattern") or ""):
        return kinds[layer % len(kinds)] in ("shared", "S")
    past_first = max(layer + 1 - config.count("index_skip_topk_offset"), 0)
    return past_first % (config.optional("index_topk_freq") or 1) > 0


def _state_bytes(config: Config, values: int) -> int:
    wide = "float32" in (config.get("mamba_ssm_cache_dtype"), config.get("mamba_ssm_dtype"))
    return values * (4 if wide else 2)


def mamba_alone(config: Config) -> Recurrent:
    """Where a model has no MLPs, `intermediate_size` is this layer's width."""
    return mamba(config, config.optional("intermediate_size"))


def mamba(config: Config, inner: int | None = None) -> Recurrent:
    hidden, state = config.size("hidden_size"), config.size("mamba_d_state")
    inner = inner or config.size("mamba_expand") * hidden
    automatic = config.get("mamba_dt_rank") == "auto"
    rank = -(-hidden // 16) if automatic else config.size("mamba_dt_rank")
    weights = inner * (3 * hidden + 2 * rank + 3 * state)
    return Recurrent(weights, _state_bytes(config, inner * state))


def mamba2(config: Config) -> Recurrent:
    hidden, state = config.size("hidden_size"), config.size("mamba_d_state")
    heads, groups = config.size("mamba_n_heads"), config.size("mamba_n_groups")
    inner = (
        config.optional("mamba_d_ssm")
        or heads * (config.optional("mamba_head_dim") or 0)
        or config.size("mamba_expand") * hidden
    )
    weights = hidden * (3 * inner + 2 * groups * state + heads)
    return Recurrent(weights, _state_bytes(config, inner * state))


def gated_delta_net(config: Config) -> Recurrent:
    key_size, heads = config.size("linear_key_head_dim"), config.size("linear_num_value_heads")
    keys = config.size("linear_num_key_heads") * key_size
    values = heads * config.size("linear_value_head_dim")
    weights = config.size("hidden_size") * (2 * keys + 3 * values + 2 * heads)
    return Recurrent(weights, _state_bytes(config, values * key_size))


def kimi_delta(config: Config) -> Recurrent:
    own = config.section("linear_attn_config", config.get("linear_attn_config") or {})
    if own.data:
        heads, size = own.size("num_heads"), own.size("head_dim")
    else:
        heads, size = config.size("linear_num_heads"), config.size("linear_head_dim")
    hidden, inner = config.size("hidden_size"), heads * size
    low_rank = size * (hidden + inner)
    gate = hidden * inner if own.flag("use_full_rank_gate") else low_rank
    return Recurrent(hidden * (4 * inner + heads) + low_rank + gate, 4 * inner * size)


def lightning_attention(config: Config) -> Recurrent:
    inner = config.size("num_attention_heads") * head_size(config)
    return Recurrent(5 * config.size("hidden_size") * inner, 4 * inner * head_size(config))


def short_convolution(config: Config) -> Recurrent:
    hidden = config.size("hidden_size")
    return Recurrent(4 * hidden * hidden, 2 * hidden * config.size("conv_L_cache"))
