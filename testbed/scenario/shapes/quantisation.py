"""How a checkpoint stores its weights, as its `quantization_config` says."""

import math
import re
from collections import defaultdict
from typing import Any, NamedTuple

from testbed.scenario.shapes.config import Config
from testbed.scenario.shapes.shape import ModelShape

# Four-bit formats keep a scale for every 16 to 128 weights.
WEIGHT_BYTES = {"bf16": 2.0, "fp8": 1.0, "fp4": 0.55, "int4": 0.52}
KV_BYTES = {"bf16": 2, "fp8": 1}

_IGNORE_LISTS = ("modules_to_not_convert", "ignore", "ignored_layers", "exclude_modules")
_ALL = "Linear"
# What the modules of each part of a layer are called
_SMALL = r"norm|index|conv|proj_(a|b|ba)$|\.g_proj|A_log|bias|sink"  # kept in 16 bits by most
_MIXERS = rf"(self|linear)_attn(?!.*({_SMALL}))|mixer\.(in|out|[qkvo])_proj"
_MLPS = r"(mlp|feed_forward)(?!.*norm)|mixer\.(up|down)_proj"
_SHARED_EXPERTS, _EXPERTS = r"shared_experts?(?!_gate)", r"(?<!shared_)experts"
_BY_NAME = {
    **dict.fromkeys(("fp8", "fbgemm_fp8", "mxfp8", "fp8_pb_wo", "w8a8_int8"), "fp8"),
    **dict.fromkeys(("mxfp4", "nvfp4", "fp4", "w4a16_nvfp4", "nvfp4_awq"), "fp4"),
    **dict.fromkeys(("w4a16_awq", "w4a8_awq"), "int4"),
}


class Formats(NamedTuple):
    """Of each kind of weights. Embeddings and the output head always take 16 bits."""

    mixers: str
    mlps: str
    experts: str

    @classmethod
    def all_in(cls, name: str) -> "Formats":
        return cls(name, name, name)

    @property
    def name(self) -> str:
        return min(self, key=WEIGHT_BYTES.__getitem__)


def read_formats(config: Config, shape: ModelShape, wanted: str | None) -> Formats:
    """`wanted` applies to all layers, unless it only repeats the checkpoint's own format."""
    if not (given := config.get("quantization_config")):
        return Formats.all_in(wanted or "bf16")
    own = config.section("quantization_config", given)
    targets = _targets(own)
    ignored = [str(entry) for key in _IGNORE_LISTS for entry in own.listed(key) or []]

    def format_of(part: str) -> str | None:
        if _layers_named(part, ignored) > shape.layers / 2:
            return "bf16"
        named = {name: _layers_named(part, modules) for name, modules in targets.items()}
        if any(named.values()):
            return max(named, key=named.__getitem__)
        return next((name for name, modules in targets.items() if _ALL in modules), "bf16")

    mlps = _SHARED_EXPERTS if shape.expert_layers else _MLPS
    found = [format_of(part) for part in (_MIXERS, mlps, _EXPERTS if shape.expert_layers else mlps)]
    formats = None if None in found or set(found) == {"bf16"} else Formats(*map(str, found))
    if wanted and (formats is None or wanted != formats.name):
        return Formats.all_in(wanted)
    if formats is None:
        config.refuse(
            "quantization_config", "names a format that is not modelled; set cost.weights"
        )
    return formats


def states_quantised_kv(config: Config) -> bool:
    own = config.section("quantization_config", config.get("quantization_config") or {})
    return bool(own.get("kv_cache_scheme") or own.get("kv_cache_quant_algo"))


def _targets(own: Config) -> dict[str | None, list[str]]:
    """The modules in each format. None stands for a format that is not modelled."""
    targets = defaultdict[str | None, list[str]](list)
    for group in own.section("config_groups", own.get("config_groups") or {}).data.values():
        scheme = own.section("config_groups", group)  # of compressed-tensors and ModelOpt
        weights = own.section("weights", scheme.get("weights") or {})
        name = _by_bits(weights.get("num_bits"), weights.get("type"))
        targets[name] += map(str, scheme.listed("targets") or [_ALL])
    layers = own.section("quantized_layers", own.get("quantized_layers") or {})
    for module, scheme in () if targets else layers.data.items():
        targets[_by_name(layers.section(module, scheme))].append(module)
    bits = own.get("bits") or own.get("w_bit")  # of GPTQ and AWQ, or else of bitsandbytes
    bits = bits or (4 if own.get("load_in_4bit") else 8 if own.get("load_in_8bit") else None)
    return targets or {_by_name(own) or _by_bits(bits, "int"): [_ALL]}


def _by_name(scheme: Config) -> str | None:
    names = (str(scheme.get(key)).lower() for key in ("quant_algo", "quant_method"))
    return next((_BY_NAME[name] for name in names if name in _BY_NAME), None)


def _by_bits(bits: Any, kind: Any) -> str | None:
    if bits == 4:
        return "fp4" if kind == "float" else "int4"
    return "fp8" if bits == 8 else None  # int8 has the same size and peak rate


def _layers_named(part: str, modules: list[str]) -> float:
    """In how many layers the list names this part. A pattern without a number names it in all."""
    named = set()
    for module in modules:
        if re.search(part, module[:200]) and not re.search("vis|audio|mtp", module):
            if not (layer := re.search(r"layers\\?\.(\d+)", module)):
                return math.inf
            named.add(layer[1])
    return len(named)
