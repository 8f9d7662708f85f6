"""A config gives transformers' own counts within 3%, or is refused with the key."""

import copy
import json
import random
from contextlib import suppress

import numpy as np
import pytest

from testbed.core.errors import InputError
from testbed.scenario.cost_schema import Roofline
from testbed.scenario.deployment import Deployment
from testbed.scenario.presets import MODELS
from testbed.scenario.shapes.config import Config
from testbed.scenario.shapes.families import FAMILIES
from testbed.scenario.shapes.layers import read_shape
from testbed.sim.cost.model import NO_WINDOW, Cost
from testbed.sim.cost.roofline import roofline_kernels

transformers = pytest.importorskip("transformers", "5.27")  # 5.0 counts tied weights twice
torch = pytest.importorskip("torch")

LLAMA = MODELS["llama-3.1-8b"]
# Few layers build quickly. Sizes that differ from one another show a key taken for another.
SMALL = {
    "num_hidden_layers": 12,
    "vocab_size": 9000,
    "pad_token_id": 0,
    "num_experts_per_tok": 2,
    "num_key_value_heads": 2,
    "num_attention_heads": 16,
    "hidden_size": 1024,
}
NEEDED = {  # where a class's defaults make no model, or leave out a part
    "bamba": {"attn_layer_indices": [3, 7], "mamba_n_heads": 32},
    "cohere2_moe": {"num_shared_experts": 2, "first_k_dense_replace": 2},
    "deepseek_v2": {"first_k_dense_replace": 2, "q_lora_rank": None},
    "dots1": {"n_routed_experts": 8, "n_shared_experts": 2, "first_k_dense_replace": 1},
    "falcon": {"new_decoder_architecture": True, "num_kv_heads": 4},
    "gemma4_text": {"num_kv_shared_layers": 5, "use_double_wide_mlp": True},
    "gemma4_unified_text": {"attention_k_eq_v": True, "num_global_key_value_heads": 1},
    "glm_moe_dsa": {"index_topk_freq": 4, "n_routed_experts": 4, "index_n_heads": 128},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 6, "mamba_n_heads": 32},
    "granitemoeshared": {"shared_intermediate_size": 8000},
    "helium": {"head_dim": 64},
    "hunyuan_v1_dense": {"head_dim": 128},
    "hunyuan_v1_moe": {"head_dim": 128, "num_experts": 4, "moe_topk": [2] * 12},
    "laguna": {"num_attention_heads_per_layer": [16, 48] * 6, "num_experts": 8},
    "lfm2": {"full_attn_idxs": [2, 5]},
    "lfm2_moe": {"layer_types": ["conv", "conv", "full_attention"] * 4},
    "mamba": {"intermediate_size": 3000},
    "mamba2": {"num_heads": 32},
    "ministral": {"head_dim": 128},
    "nemotron_h": {"moe_latent_size": 256},
    "opt": {"word_embed_proj_dim": 1024},
    "qwen2": {"use_sliding_window": True, "max_window_layers": 4},
    "qwen3_moe": {"decoder_sparse_step": 2, "mlp_only_layers": [1]},
}
AUTO = transformers.models.auto.modeling_auto
WITH_HEAD = AUTO.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.keys() - {"phi4_multimodal"}
TEXT_MODELS = {name for name in AUTO.MODEL_MAPPING_NAMES if name.endswith("_text")}
IN_TRANSFORMERS = sorted(FAMILIES.keys() & (WITH_HEAD | TEXT_MODELS | {"mistral4"}))


def shape_of(data):
    return read_shape(Config(data, "config.json"))


def as_saved(config):
    return json.loads(config.to_json_string(use_diff=False))


def small_config(name):
    default = transformers.AutoConfig.for_model(name)
    sizes = {key: size for key, size in SMALL.items() if key in dir(default)}
    sizes |= {key: SMALL[key] for key in SMALL.keys() & default.attribute_map}
    if hasattr(default, "kv_lora_rank"):
        sizes["num_key_value_heads"] = SMALL["num_attention_heads"]
    return transformers.AutoConfig.for_model(name, **sizes | NEEDED.get(name, {}))


def growth(shape):
    return sum(a.values_per_gpu(1) for a in shape.attention if a.owns_kv and not a.window)


def read(tmp_path, data, **section):
    (tmp_path / "config.json").write_text(json.dumps(data))
    return Deployment.of(Roofline(model=str(tmp_path), **section))


@pytest.mark.parametrize("name", IN_TRANSFORMERS)
def test_every_family_has_the_parameters_and_kv_of_transformers(name):
    config = small_config(name)
    shape = shape_of(as_saved(config))
    auto = transformers.AutoModelForCausalLM if name in WITH_HEAD else transformers.AutoModel
    with torch.device("meta"):
        model = auto.from_config(config)
    head = 0 if name in WITH_HEAD else shape.lookup_weights
    assert shape.parameters == pytest.approx(model.num_parameters() + head, rel=0.01)
    if widths := [
        module.out_features
        for path, module in model.named_modules()
        if path.endswith(("attn.k_proj", "attn.v_proj", "kv_a_proj_with_mqa"))
        and name not in ("kimi_linear", "olmo_hybrid", "gemma4_unified_text")
    ]:
        assert sum(a.values_per_gpu(1) for a in shape.attention if a.owns_kv) == sum(widths)


@pytest.mark.parametrize("name", IN_TRANSFORMERS)
def test_a_key_that_is_left_out_means_what_it_does_to_transformers(name):
    saved = as_saved(small_config(name))
    whole = Config(saved, "")
    read_shape(whole)
    for key in [key for key in saved if key != "model_type" and not whole.is_unread(key)]:
        without = {other: value for other, value in saved.items() if other != key}
        try:
            ours = shape_of(without)
        except InputError:
            continue
        with suppress(InputError, ValueError, TypeError, hub_errors().StrictDataclassError):
            theirs = shape_of(as_saved(transformers.AutoConfig.for_model(**copy.deepcopy(without))))
            assert ours.parameters == pytest.approx(theirs.parameters, rel=0.01), key
            assert key == "max_position_embeddings" or growth(ours) == growth(theirs), key


def hub_errors():
    return pytest.importorskip("huggingface_hub.errors")


@pytest.mark.parametrize(
    ("name", "billions", "active", "kv_bytes", "weights"),
    [  # as their publishers and transformers count them
        ("Meta-Llama-3.1-8B", 8.03, 8.03, 131_072, "bf16"),
        ("Qwen3-32B", 32.76, 32.76, 262_144, "bf16"),
        ("Qwen3-30B-A3B", 30.53, 3.35, 98_304, "bf16"),
        ("Qwen3-235B-A22B-FP8", 235.1, 22.2, 192_512, "fp8"),
        ("Qwen3.5-27B", 26.9, 26.9, 65_536, "bf16"),
        ("DeepSeek-V3", 671.0, 37.55, 70_272, "fp8"),
        ("gpt-oss-120b", 116.8, 5.71, 36_864, "fp4"),
        ("Llama-4-Maverick-17B-128E-Instruct", 400.7, 17.2, 49_152, "bf16"),
        ("NVIDIA-Nemotron-3-Nano-30B-A3B-BF16", 31.58, 3.58, 6_144, "bf16"),
        ("Llama-3_3-Nemotron-Super-49B-v1", 49.87, 49.87, 200_704, "bf16"),
    ],
)
def test_published_configs(data, name, billions, active, kv_bytes, weights):
    deployment = Deployment.of(Roofline(model=str(data / "configs" / f"{name}.json")))
    counts = deployment.model.parameters / 1e9, deployment.model.active_parameters / 1e9
    assert counts == pytest.approx((billions, active), rel=0.005)
    assert (deployment.kv_bytes_per_token, deployment.weights.name) == (kv_bytes, weights)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "zamba2"}, "model_type 'zamba2'"),
        ({"compress_ratios": [0, 4]}, "compress_ratios"),
        ({"index_topk": 2048}, "index_topk"),
        ({"n_routed_experts": 8}, "n_routed_experts is not modelled"),
        ({"layer_types": ["linear_attention"] * 32}, "layer_types has 'linear_attention'"),
        ({"layer_types": ["full_attention"]}, "layer_types has 1 entries"),
        ({"num_hidden_layers": 10**8}, "num_hidden_layers should give 1 to"),
        ({"hidden_size": "wide"}, "hidden_size should be a positive"),
        ({"quantization_config": {"quant_method": "aqlm"}}, "quantization_config .*cost.weights"),
    ],
)
def test_what_is_not_modelled_is_refused_by_its_key(tmp_path, change, message):
    with pytest.raises(InputError, match=f"config.json: {message}"):
        read(tmp_path, LLAMA | change)


def test_any_value_of_any_key_gives_times_or_a_refusal(data, tmp_path):
    odd = [
        None,
        0,
        1,
        -1,
        999_999_999,
        2.5,
        float("nan"),
        True,
        "",
        "x",
        [],
        [[]],
        [1],
        {},
        {"": 1},
    ]
    choice = random.Random(0).choice
    configs = [json.loads(path.read_text()) for path in sorted(data.glob("configs/*.json"))]
    for _ in range(150):
        config = copy.deepcopy(choice(configs))
        section = choice([config, *(each for each in config.values() if isinstance(each, dict))])
        section[choice(list(section))] = choice(odd)
        with suppress(InputError):
            kernels = roofline_kernels(Roofline(), read(tmp_path, config))
            assert np.isfinite(Cost(kernels).packed).all()


def test_a_size_of_the_experts_is_read_or_refused():
    mixtral = MODELS["mixtral-8x7b"]
    narrow = shape_of(mixtral | {"routed_expert_hidden_size": 2048})  # as in Kimi K3
    assert narrow.expert_weights == shape_of(mixtral).expert_weights / 2
    with pytest.raises(InputError, match="expert_input_dim is not modelled"):
        shape_of(mixtral | {"expert_input_dim": 2048})


def test_sparse_attention_keeps_all_tokens_and_reads_few(data, tmp_path):
    dense = json.loads((data / "configs/DeepSeek-V3.json").read_text())
    indexer = {"index_topk": 2048, "index_n_heads": 64, "index_head_dim": 128}
    sparse = read(tmp_path, dense | indexer | {"model_type": "deepseek_v32"})  # DeepSeek-V3.2
    assert sparse.kv_bytes_per_token == 61 * (576 + 128) * 2
    reads = {each.window: each.read_ns for each in roofline_kernels(Roofline(), sparse).layers}
    assert reads[2048] / reads[NO_WINDOW] == pytest.approx(2 * 576 / 128)


def test_the_text_model_of_a_multimodal_config_takes_its_familys_defaults():
    sizes = {"hidden_size": 2560, "intermediate_size": 10240, "num_hidden_layers": 34}
    text = {"model_type": "gemma3_text", "sliding_window": 1024, **sizes}
    shape = shape_of({"model_type": "gemma3", "hidden_size": 7, "text_config": text})
    assert (round(shape.parameters / 1e7), growth(shape)) == (388, 5 * 4 * 512)  # Gemma 3 4B


MIXED = {
    "model.layers.0.self_attn.q_proj": {"quant_algo": "FP8"},
    "model.layers.0.mlp.up_proj": {"quant_algo": "W4A16_NVFP4"},
}


def groups(bits, kind, targets=("Linear",)):
    group = {"weights": {"num_bits": bits, "type": kind}, "targets": targets}
    return {"quant_method": "compressed-tensors", "config_groups": {"a": group}}


@pytest.mark.parametrize(
    ("stated", "formats"),
    [
        ({"quant_method": "awq", "bits": 4}, ("int4", "int4")),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, ("fp4", "fp4")),
        (groups(8, "float") | {"ignore": ["lm_head", "model.layers.0.self_attn"]}, ("fp8", "fp8")),
        (groups(4, "int") | {"ignore": ["re:.*self_attn.*"]}, ("bf16", "int4")),
        ({"quant_method": "fp8", "ignore": ["re:.*self_attn.indexers_proj"]}, ("fp8", "fp8")),
        (groups(4, "float", ["re:.*mlp.*"]), ("bf16", "fp4")),
        ({"quant_algo": "MIXED_PRECISION", "quantized_layers": MIXED}, ("fp8", "fp4")),
    ],
)
def test_weights_take_the_format_that_the_checkpoint_states(tmp_path, stated, formats):
    data = LLAMA | {"quantization_config": stated}
    assert read(tmp_path, data).weights[:2] == formats
    assert read(tmp_path, data, weights="bf16").weight_bytes == pytest.approx(16.06e9, rel=1e-3)


def test_a_folder_may_state_its_format_in_a_second_file(tmp_path):
    (tmp_path / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "FP8"}}')
    assert read(tmp_path, LLAMA).weight_bytes == pytest.approx(9.08e9, rel=1e-3)
