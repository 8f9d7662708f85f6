"""Which layers have a window, a recurrent state or experts, where a config has no list of them."""

import re
from collections.abc import Callable

from testbed.scenario.shapes.config import Config

FULL, SLIDING, RECURRENT, BOTH = "full", "sliding", "recurrent", "recurrent and full"

MixerRule = Callable[[Config, int], str]
ExpertRule = Callable[[Config, int], bool]


def always(kind: str) -> MixerRule:
    return lambda config, layer: kind


def full_every(key: str, others: str = SLIDING) -> MixerRule:
    """The last of every `key` layers has full attention."""
    return lambda config, layer: others if (layer + 1) % config.size(key) else FULL


def full_at(key: str) -> MixerRule:
    return lambda config, layer: FULL if layer in (config.listed(key) or []) else RECURRENT


def only_listed(config: Config, layer: int) -> str:
    config.refuse("layer_types", "is missing")


def sliding_if_given(config: Config, layer: int) -> str:
    return SLIDING if config.optional("sliding_window") else FULL


def sliding_if_used(config: Config, layer: int) -> str:
    return SLIDING if config.flag("use_sliding_window") else FULL


def qwen_windows(config: Config, layer: int) -> str:
    used = config.flag("use_sliding_window")
    return SLIDING if used and layer >= config.count("max_window_layers") else FULL


def listed_if_used(config: Config, layer: int) -> str:
    return only_listed(config, layer) if config.flag("use_sliding_window") else FULL


def listed_if_given(config: Config, layer: int) -> str:
    return only_listed(config, layer) if config.optional("sliding_window") else FULL


def llama4_windows(config: Config, layer: int) -> str:
    if rotary := config.listed("no_rope_layers"):
        return SLIDING if rotary[layer % len(rotary)] else FULL
    return full_every("no_rope_layer_interval")(config, layer)


def mimo_windows(config: Config, layer: int) -> str:
    if sliding := config.listed("hybrid_layer_pattern"):
        return SLIDING if sliding[layer % len(sliding)] else FULL
    return only_listed(config, layer)


def jamba_mixers(config: Config, layer: int) -> str:
    full = layer % config.size("attn_layer_period") == config.count("attn_layer_offset")
    return FULL if full else RECURRENT


def kimi_mixers(config: Config, layer: int) -> str:
    own = config.section("linear_attn_config", config.get("linear_attn_config"))
    return full_at("full_attn_layers")(own, layer + 1)  # it counts from 1


def every_layer(config: Config, layer: int) -> bool:
    return True


def after(key: str) -> ExpertRule:
    """The first `key` layers are dense."""

    def has_experts(config: Config, layer: int) -> bool:
        if isinstance(sparse := config.get("moe_layer_freq"), list) and sparse:
            return bool(sparse[layer % len(sparse)])
        if sparse not in (None, 1):
            config.refuse("moe_layer_freq", "other than 1 is not modelled")
        return layer >= config.count(key)

    return has_experts


def qwen_experts(config: Config, layer: int) -> bool:
    dense = layer in (config.listed("mlp_only_layers") or [])
    return not dense and (layer + 1) % (config.optional("decoder_sparse_step") or 1) == 0


def llama4_experts(config: Config, layer: int) -> bool:
    if (layers := config.listed("moe_layers")) is not None:
        return layer in layers
    return (layer + 1) % config.size("interleave_moe_layer_step") == 0


def ernie_experts(config: Config, layer: int) -> bool:
    to_the_end = config.get("moe_layer_end_index") in (None, -1)
    last = layer if to_the_end else config.count("moe_layer_end_index")
    within = config.count("moe_layer_start_index") <= layer <= last
    return within and (layer + 1) % config.size("moe_layer_interval") == 0


def step_experts(config: Config, layer: int) -> bool:
    if not (layers := config.get("moe_layers_enum")):
        config.refuse("moe_layers_enum", "is missing")
    return str(layer) in re.findall(r"\d+", str(layers))


def jamba_experts(config: Config, layer: int) -> bool:
    in_turn = layer % config.size("expert_layer_period") == config.count("expert_layer_offset")
    return in_turn and config.size("num_experts") > 1


def if_any_experts(config: Config, layer: int) -> bool:
    return config.count("num_experts") > 0


def gemma4_experts(config: Config, layer: int) -> bool:
    config.allow("num_experts")  # published files of dense models carry it too
    return config.flag("enable_moe_block")
