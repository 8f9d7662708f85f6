"""Published sizes of common GPUs and models, and the same sizes from a `config.json`."""

import json
import re
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from testbed.core.arguments import nearest
from testbed.core.errors import InputError
from testbed.scenario import limits
from testbed.traces.text import read_text


class Gpu(NamedTuple):
    tflops: float  # dense, 16-bit inputs, float32 sums
    bandwidth_gb_s: float


class ModelShape(NamedTuple):
    """A decoder-only transformer."""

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
        mlp = self.mlp_matrices * self.hidden * self.mlp_size
        return self.layers * (attention + experts * mlp)


GPUS = {
    "a10": Gpu(125, 600),
    "a100-40gb": Gpu(312, 1555),
    "a100": Gpu(312, 2039),
    "b200": Gpu(2250, 8000),
    "h100": Gpu(989, 3350),
    "h100-pcie": Gpu(756, 2000),
    "h200": Gpu(989, 4800),
    "l4": Gpu(121, 300),
    "l40s": Gpu(362, 864),
    "mi300x": Gpu(1307, 5300),
    "rtx3090": Gpu(71, 936),
    "rtx4090": Gpu(165, 1008),
}

MODELS = {
    "llama-2-7b": ModelShape(32, 4096, 32, 32, 128, 11008, 32000),
    "llama-2-13b": ModelShape(40, 5120, 40, 40, 128, 13824, 32000),
    "llama-3.1-8b": ModelShape(32, 4096, 32, 8, 128, 14336, 128256),
    "llama-3.1-70b": ModelShape(80, 8192, 64, 8, 128, 28672, 128256),
    "llama-3.2-1b": ModelShape(16, 2048, 32, 8, 64, 8192, 128256),
    "llama-3.2-3b": ModelShape(28, 3072, 24, 8, 128, 8192, 128256),
    "mistral-7b": ModelShape(32, 4096, 32, 8, 128, 14336, 32000),
    "mixtral-8x7b": ModelShape(32, 4096, 32, 8, 128, 14336, 32000, experts=8, active_experts=2),
    "qwen2.5-7b": ModelShape(28, 3584, 28, 4, 128, 18944, 152064),
    "qwen2.5-32b": ModelShape(64, 5120, 40, 8, 128, 27648, 152064),
    "qwen2.5-72b": ModelShape(80, 8192, 64, 8, 128, 29568, 152064),
    "qwen3-8b": ModelShape(36, 4096, 32, 8, 128, 12288, 151936),
}

_T = TypeVar("_T")
_UNGATED = {"gpt2", "gpt_neox", "gptj", "opt", "bloom", "falcon", "phi", "starcoder2"}


def _plain(name: str) -> str:
    return "".join(filter(str.isalnum, name.lower()))


def _preset(presets: dict[str, _T], name: str) -> _T | None:
    return next((item for key, item in presets.items() if _plain(key) == _plain(name)), None)


def names_file(model: str) -> bool:
    return _preset(MODELS, model) is None and (model.endswith(".json") or "/" in model)


def gpu_preset(name: str) -> Gpu:
    gpu = _preset(GPUS, name)
    if gpu is None:
        raise InputError(f"no GPU preset {name!r}{nearest(name, GPUS)}")
    return gpu


def model_shape(name: str) -> ModelShape:
    """A preset, or else the path of a Hugging Face `config.json` or of its folder."""
    shape = _preset(MODELS, name)
    if shape is not None:
        return shape
    if not names_file(name):
        raise InputError(f"no model preset {name!r}{nearest(name, MODELS)}")
    path = Path(name) / "config.json" if Path(name).is_dir() else Path(name)
    text = read_text(path, limits.SCENARIO_BYTES)
    try:
        config = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}:{getattr(error, 'lineno', 1)}: not JSON: {error}") from None
    if isinstance(config, dict) and isinstance(config.get("text_config"), dict):
        config = config | config["text_config"]
    if not isinstance(config, dict):
        raise InputError(f"{path}: should hold a JSON object")
    return _from_config(config, path)


def _from_config(config: dict[str, Any], path: Path) -> ModelShape:
    def size(*keys: str, default: int | None = None) -> int:
        value = next((config[key] for key in keys if config.get(key) is not None), default)
        if not re.fullmatch(r"[1-9][0-9]{0,8}(\.0)?", str(value)):
            raise InputError(f"{path}: {keys[0]} should be a positive whole number, not {value!r}")
        return int(float(str(value)))

    if config.get("kv_lora_rank"):
        raise InputError(f"{path}: latent attention (kv_lora_rank) is not modelled")
    hidden = size("hidden_size", "n_embd", "d_model")
    heads = size("num_attention_heads", "n_head")
    mlp_keys = ("moe_intermediate_size", "intermediate_size", "n_inner", "ffn_dim")
    return ModelShape(
        layers=size("num_hidden_layers", "n_layer"),
        hidden=hidden,
        heads=heads,
        kv_heads=size("num_key_value_heads", default=1 if config.get("multi_query") else heads),
        head_size=size("head_dim", default=hidden // heads),
        mlp_size=size(*mlp_keys, default=4 * hidden),
        vocab_size=size("vocab_size"),
        mlp_matrices=2 if str(config.get("model_type")) in _UNGATED else 3,
        experts=size("num_local_experts", "num_experts", default=1),
        active_experts=size("num_experts_per_tok", default=1),
    )
