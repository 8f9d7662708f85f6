"""Published sizes of common GPUs and models, and the way to a `config.json`."""

from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from testbed.core.arguments import nearest
from testbed.core.errors import InputError
from testbed.scenario.shapes.config import Config, read_json
from testbed.scenario.shapes.version1 import UniformShape, read_uniform_shape


class Gpu(NamedTuple):
    tflops: float  # dense, 16-bit inputs, float32 sums
    bandwidth_gb_s: float
    memory_gib: float  # what a program can allocate, a little under the name's figure
    link_gb_s: float  # to other GPUs, in one direction
    narrowest_bits: int = 16  # of the floats that it multiplies; half the bits, twice the rate


_PCIE_4, _PCIE_5 = 32, 64

GPUS = {
    "a10": Gpu(125, 600, 22.0, _PCIE_4),
    "a100-40gb": Gpu(312, 1555, 39.4, 300),
    "a100": Gpu(312, 2039, 79.2, 300),
    "b200": Gpu(2250, 8000, 178.4, 900, 4),
    "h100": Gpu(989, 3350, 79.2, 450, 8),
    "h100-pcie": Gpu(756, 2000, 79.2, _PCIE_5, 8),
    "h200": Gpu(989, 4800, 139.8, 450, 8),
    "l4": Gpu(121, 300, 22.0, _PCIE_4, 8),
    "l40s": Gpu(362, 864, 44.4, _PCIE_4, 8),
    "mi300x": Gpu(1307, 5300, 192.0, 448, 8),
    "rtx3090": Gpu(71, 936, 23.6, _PCIE_4),
    "rtx4090": Gpu(165, 1008, 23.5, _PCIE_4, 8),
    "rtxpro6000": Gpu(480, 1597, 95.0, _PCIE_5, 4),  # the Server Edition
}

_KEYS = (
    "model_type",
    "num_hidden_layers",
    "hidden_size",
    "num_attention_heads",
    "num_key_value_heads",
    "intermediate_size",
    "vocab_size",
    "max_position_embeddings",
)


def _model(*values: str | int, **others: Any) -> dict[str, Any]:
    return dict(zip(_KEYS, values, strict=True)) | others


MODELS = {
    "llama-2-7b": _model("llama", 32, 4096, 32, 32, 11008, 32000, 4096),
    "llama-2-13b": _model("llama", 40, 5120, 40, 40, 13824, 32000, 4096),
    "llama-3.1-8b": _model("llama", 32, 4096, 32, 8, 14336, 128256, 131072),
    "llama-3.1-70b": _model("llama", 80, 8192, 64, 8, 28672, 128256, 131072),
    "llama-3.2-1b": _model("llama", 16, 2048, 32, 8, 8192, 128256, 131072, tie_word_embeddings=1),
    "llama-3.2-3b": _model("llama", 28, 3072, 24, 8, 8192, 128256, 131072, tie_word_embeddings=1),
    "mistral-7b": _model("mistral", 32, 4096, 32, 8, 14336, 32000, 32768, sliding_window=None),
    "mixtral-8x7b": _model(
        "mixtral", 32, 4096, 32, 8, 14336, 32000, 32768, num_experts=8, num_experts_per_tok=2
    ),
    "qwen2.5-7b": _model("qwen2", 28, 3584, 28, 4, 18944, 152064, 32768),
    "qwen2.5-32b": _model("qwen2", 64, 5120, 40, 8, 27648, 152064, 32768),
    "qwen2.5-72b": _model("qwen2", 80, 8192, 64, 8, 29568, 152064, 32768),
    "qwen3-8b": _model("qwen3", 36, 4096, 32, 8, 12288, 151936, 40960),
}

_T = TypeVar("_T")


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


def model_config(name: str) -> Config:
    """A preset, or else the path of a Hugging Face `config.json` or of its folder."""
    if (preset := _preset(MODELS, name)) is not None:
        return Config(preset, name)
    if not names_file(name):
        raise InputError(f"no model preset {name!r}{nearest(name, MODELS)}")
    path = Path(name) / "config.json" if Path(name).is_dir() else Path(name)
    if not path.exists() and path.suffix != ".json":
        raise InputError(f"{path}: no such folder; of a model on the hub, download the config.json")
    data = read_json(path)
    beside = path.with_name("hf_quant_config.json")  # where NVIDIA's checkpoints say it
    if path.name == "config.json" and not data.get("quantization_config") and beside.is_file():
        data["quantization_config"] = read_json(beside).get("quantization")
    return Config(data, str(path))


def model_shape(name: str) -> UniformShape:
    """As `version: 1` reads it, which is wrong for many newer models."""
    return read_uniform_shape(model_config(name))


def model_name(name: str) -> str:
    """For people: a preset as it is, and a file by its own name or else by its folder's."""
    path = Path(name)
    if not names_file(name):
        return name
    return (path.parent.name if path.name == "config.json" else path.name).removesuffix(".json")
