"""The architectures that we know, by `model_type`.

Two families can have the same keys and different weights, so one that is not here is refused.
tests/cost/test_shapes.py holds every entry to transformers' own counts.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self

from testbed.scenario.shapes import mixers, patterns
from testbed.scenario.shapes.config import Config
from testbed.scenario.shapes.patterns import BOTH, FULL, RECURRENT, after, always, full_every
from testbed.scenario.shapes.shape import Recurrent


class Moe(NamedTuple):
    """Where a family has experts, and the keys of their sizes."""

    layers: patterns.ExpertRule = patterns.every_layer
    width: str = "moe_intermediate_size"
    shared_count: str | None = None  # of shared experts that are as wide as the routed ones
    shared_width: str | None = None


def _intermediate(config: Config, layer: int) -> int:
    return config.size("intermediate_size")


class Family(NamedTuple):
    pattern: patterns.MixerRule = always(FULL)
    attention: Callable[[Config, int, bool], mixers.Mixer] = mixers.attention
    recurrent: Callable[[Config], Recurrent] | None = None
    window: str = "sliding_window"
    mlp_width: Callable[[Config, int], int] = _intermediate
    mlp_matrices: int = 3  # 2 without a gate
    moe: Moe | None = None
    learned_positions: bool = False
    defaults: Mapping[str, Any] = {}  # what transformers takes for a key that is left out

    def but(self, **changes: Any) -> Self:
        return self._replace(**changes)

    def assuming(self, **defaults: Any) -> Self:
        return self._replace(defaults={**self.defaults, **defaults})


def _key(name: str) -> Callable[[Config, int], int]:
    return lambda config, layer: config.count(name)


def _no_mlp(config: Config, layer: int) -> int:
    return 0


def _four_times(config: Config, layer: int) -> int:
    return config.optional("intermediate_size") or 4 * config.size("hidden_size")


def _gemma4_width(config: Config, layer: int) -> int:
    shares_kv = layer >= config.size("num_hidden_layers") - config.count("num_kv_shared_layers")
    return _intermediate(config, layer) * (1 + (shares_kv and config.flag("use_double_wide_mlp")))


def _cohere_width(config: Config, layer: int) -> int:
    return config.optional("prefix_dense_intermediate_size") or _intermediate(config, layer)


def _lfm2_width(config: Config, layer: int) -> int:
    width = config.optional("block_ff_dim") or _intermediate(config, layer)
    if not config.flag("block_auto_adjust_ff_dim"):
        return width
    if config.get("block_ffn_dim_multiplier") not in (None, 1):
        config.refuse("block_ffn_dim_multiplier", "other than 1 is not modelled")
    multiple = config.size("block_multiple_of")
    return -(-(2 * width // 3) // multiple) * multiple


_TIED: dict[str, Any] = {"tie_word_embeddings": True}
_DENSE = Family()
_MULTI_HEAD = _DENSE.assuming(num_key_value_heads=None)
_UNGATED = _MULTI_HEAD.but(mlp_matrices=2)
_GPT = _UNGATED.but(mlp_width=_four_times)
_MISTRAL = Family(patterns.sliding_if_given)
_LISTED = Family(patterns.only_listed)
_QWEN2 = Family(patterns.qwen_windows)
_GEMMA = _DENSE.assuming(head_dim=256, **_TIED)
_GEMMA2 = _GEMMA.but(pattern=full_every("sliding_window_pattern")).assuming(
    sliding_window_pattern=2
)
_GATED = Family(attention=mixers.gated_attention).assuming(head_dim=128)
_LATENT = Family(attention=mixers.latent_attention)
_QWEN3_5 = Family(
    full_every("full_attention_interval", RECURRENT), mixers.gated_attention, mixers.gated_delta_net
).assuming(full_attention_interval=4, head_dim=256)
_MAMBA = Family(always(RECURRENT), recurrent=mixers.mamba_alone, mlp_width=_no_mlp)

_MIXTRAL_MOE = Moe(width="intermediate_size")
_GRANITE_MOE = Moe(patterns.if_any_experts, "intermediate_size", None, "shared_intermediate_size")
_QWEN_MOE = Moe(patterns.qwen_experts, shared_width="shared_expert_intermediate_size")
_DEEPSEEK_MOE = Moe(after("first_k_dense_replace"), shared_count="num_shared_experts")
_LATER_MOE = Moe(after("num_dense_layers"), shared_count="num_shared_experts")

# The text models of LLaVA and Gemma 3 list only what differs from their class's defaults.
_LLAMA = _MULTI_HEAD.assuming(
    hidden_size=4096,
    intermediate_size=11008,
    num_hidden_layers=32,
    num_attention_heads=32,
    vocab_size=32000,
)
_GEMMA3 = _GEMMA2.assuming(
    sliding_window_pattern=6,
    num_attention_heads=8,
    num_key_value_heads=4,
    vocab_size=262208,
    max_position_embeddings=131072,
)
_GEMMA4 = _GEMMA.but(
    pattern=patterns.only_listed,
    attention=mixers.gemma4_attention,
    mlp_width=_gemma4_width,
    moe=Moe(patterns.gemma4_experts, shared_width="intermediate_size"),
).assuming(global_head_dim=512, num_kv_shared_layers=0)

_BY_NAMES = {
    # Dense
    "llama": _LLAMA,
    "granite olmo olmo2 hyperclovax minicpm internlm2": _MULTI_HEAD,
    "bitnet diffllama stablelm exaone hunyuan_v1_dense glm4v_text": _DENSE,
    "glm glm4 helium seed_oss internlm3 iquestcoder": _DENSE.assuming(head_dim=128),
    "ernie4_5": _DENSE.assuming(head_dim=128, **_TIED),
    "cohere": _MULTI_HEAD.assuming(**_TIED),
    "gemma": _GEMMA,
    "apertus apertus1p5_text arcee gpt_neox jais2 nanochat nemotron persimmon phi": _UNGATED,
    "gptj codegen": _GPT,
    "bloom": _GPT.assuming(**_TIED),
    "gpt2": _GPT.but(learned_positions=True).assuming(**_TIED),
    "opt": _UNGATED.but(learned_positions=True).assuming(**_TIED),
    "falcon": _GPT.but(attention=mixers.multi_query_attention).assuming(multi_query=True, **_TIED),
    "gpt_bigcode": _GPT.but(
        attention=mixers.multi_query_attention, learned_positions=True
    ).assuming(multi_query=True, **_TIED),
    # With sliding windows, at least as an option
    "mistral ministral": _MISTRAL.assuming(sliding_window=4096),
    "ministral3": _MISTRAL.assuming(head_dim=128),
    "phi3 phi4_multimodal": _MISTRAL.assuming(num_key_value_heads=None),
    "starcoder2": _MISTRAL.but(mlp_matrices=2).assuming(**_TIED),
    "qwen2 qwen2_vl qwen2_vl_text qwen2_5_vl qwen2_5_vl_text qwen2_5_omni_text mimo": _QWEN2,
    "qwen3 qwen3_vl_text": _QWEN2.assuming(head_dim=128),
    "smollm3": Family(patterns.listed_if_used).assuming(**_TIED),
    "gemma2 vaultgemma": _GEMMA2,
    "gemma3_text": _GEMMA3,
    "gemma4_text": _GEMMA4.assuming(hidden_size_per_layer_input=256),
    "gemma4_unified_text": _GEMMA4,
    "cohere2": Family(full_every("sliding_window_pattern")).assuming(**_TIED),
    "exaone4": Family(patterns.listed_if_given).assuming(sliding_window=4096),
    "olmo3": _LISTED,
    "cwm": _LISTED.assuming(head_dim=128),
    "granite_swa": _LISTED.assuming(**_TIED),
    # Experts
    "mixtral phimoe": _MISTRAL.but(moe=_MIXTRAL_MOE),
    "olmoe flex_olmo granitemoe": Family(moe=_MIXTRAL_MOE),
    "granitemoeshared": Family(moe=_GRANITE_MOE),
    "granitemoe_swa": _LISTED.but(moe=_GRANITE_MOE),
    "minimax_m2": Family(moe=_MIXTRAL_MOE).assuming(head_dim=128),
    "gpt_oss": _LISTED.but(moe=_MIXTRAL_MOE).assuming(head_dim=64),
    "qwen2_moe": Family(patterns.listed_if_used, moe=_QWEN_MOE),
    "qwen3_moe qwen3_vl_moe_text qwen3_omni_moe_text": Family(
        patterns.sliding_if_used, moe=Moe(patterns.qwen_experts)
    ),
    "glm4_moe glm4v_moe_text deepseek": Family(moe=_DEEPSEEK_MOE),
    "sarvam_moe": Family(moe=_DEEPSEEK_MOE).assuming(head_dim=64),
    "param2moe": Family(moe=_DEEPSEEK_MOE).assuming(head_dim=64, **_TIED),
    "minicpm5_moe": _GATED.but(moe=_DEEPSEEK_MOE),
    "mellum": _LISTED.but(moe=Moe()).assuming(head_dim=128),
    "kolibri1": _LISTED.but(moe=_QWEN_MOE).assuming(head_dim=128),
    "flint": _LISTED.but(moe=_QWEN_MOE).assuming(head_dim=128, mlp_only_layers=[0, 1]),
    "dots1": Family(patterns.listed_if_given, moe=_DEEPSEEK_MOE),
    "solar_open": Family(moe=Moe(shared_count="num_shared_experts")).assuming(head_dim=128),
    "hy_v3": Family(moe=_DEEPSEEK_MOE).assuming(head_dim=128),
    "exaone_moe": _LISTED.but(moe=_DEEPSEEK_MOE),
    "afmoe": _GATED.but(pattern=patterns.only_listed, moe=_LATER_MOE),
    "ernie4_5_moe": Family(
        moe=Moe(patterns.ernie_experts, shared_count="num_shared_experts")
    ).assuming(**_TIED),
    "hunyuan_v1_moe": Family(moe=_MIXTRAL_MOE._replace(shared_width="intermediate_size")),
    "cohere2_moe": _LISTED.but(
        mlp_width=_cohere_width, moe=_DEEPSEEK_MOE._replace(width="intermediate_size")
    ).assuming(head_dim=128, **_TIED),
    "laguna": _LISTED.but(attention=mixers.laguna_attention, moe=_QWEN_MOE).assuming(
        head_dim=128, gating=True, mlp_only_layers=[0]
    ),
    "step3p5": _LISTED.but(
        attention=mixers.step_attention,
        moe=Moe(patterns.step_experts, shared_width="share_expert_dim"),
    ).assuming(head_dim=128),
    "llama4_text": Family(
        patterns.llama4_windows,
        window="attention_chunk_size",
        mlp_width=_key("intermediate_size_mlp"),
        moe=Moe(patterns.llama4_experts, "intermediate_size", None, "intermediate_size"),
    ).assuming(no_rope_layer_interval=4, attention_chunk_size=8192, head_dim=128),
    "mimo_v2_flash": Family(
        patterns.mimo_windows, mixers.mimo_attention, moe=Moe(after("first_k_dense_replace"))
    ).assuming(first_k_dense_replace=1),
    # Latent attention
    "minicpm3 youtu": _LATENT.assuming(**_TIED),
    "deepseek_v2 deepseek_v3 kimi_k2 kimi_k25 glm4_moe_lite axk1 sarvam_mla mistral4": _LATENT.but(
        moe=_DEEPSEEK_MOE
    ),
    "deepseek_v32 glm_moe_dsa": Family(
        attention=mixers.sparse_attention, moe=_DEEPSEEK_MOE
    ).assuming(index_skip_topk_offset=2),
    # Linear attention, Mamba and convolutions
    "qwen3_5_text": _QWEN3_5,
    "qwen3_next qwen3_5_moe_text": _QWEN3_5.but(moe=_QWEN_MOE),
    "olmo_hybrid": _LISTED.but(recurrent=mixers.gated_delta_net),
    "kimi_linear": _LATENT.but(
        pattern=patterns.kimi_mixers, recurrent=mixers.kimi_delta, moe=_DEEPSEEK_MOE
    ),
    "minimax": _LISTED.but(recurrent=mixers.lightning_attention, moe=_MIXTRAL_MOE),
    "mamba falcon_mamba": _MAMBA.assuming(**_TIED),
    "mamba2": _MAMBA.but(recurrent=mixers.mamba2),
    "jamba": Family(
        patterns.jamba_mixers,
        recurrent=mixers.mamba,
        moe=Moe(patterns.jamba_experts, "intermediate_size"),
    ),
    "bamba": Family(patterns.full_at("attn_layer_indices"), recurrent=mixers.mamba2),
    "falcon_h1": Family(always(BOTH), recurrent=mixers.mamba2).assuming(mamba_d_ssm=1024),
    "granitemoehybrid": _LISTED.but(
        recurrent=mixers.mamba2, mlp_width=_key("shared_intermediate_size"), moe=_GRANITE_MOE
    ),
    "lfm2": Family(
        patterns.full_at("full_attn_idxs"),
        recurrent=mixers.short_convolution,
        mlp_width=_lfm2_width,
    ).assuming(block_auto_adjust_ff_dim=True, **_TIED),
    "lfm2_moe": _LISTED.but(
        recurrent=mixers.short_convolution, moe=Moe(after("num_dense_layers"))
    ).assuming(**_TIED),
    # Their layers are listed in ways of their own, which layers.py reads.
    "nemotron_h": Family(
        recurrent=mixers.mamba2,
        mlp_matrices=2,
        moe=Moe(shared_width="moe_shared_expert_intermediate_size"),
    ).assuming(head_dim=128),
    "nemotron-nas": _DENSE,
}
FAMILIES = {name: family for names, family in _BY_NAMES.items() for name in names.split()}
