"""How a checkpoint stores its weights, as its `quantization_config` says."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from testbed.scenario.shapes.config import Config
from testbed.scenario.shapes.shape import ModelShape

# Four-bit formats keep a scale for every 16 to 128 weights.
WEIGHT_BYTES = {"bf16": 2.0, "fp8": 1.0, "fp4": 0.55, "int4": 0.52}
KV_BYTES = {"bf16": 2, "fp8": 1}

_IGNORE_LISTS = ("modules_to_not_convert", "ignore", "ignored_layers", "exclude_modules")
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
    name = _format(own)
    if wanted and wanted != name:
        return Formats.all_in(wanted)
    if name is None:
        config.refuse(
            "quantization_config", "names a format that is not modelled; set cost.weights"
        )
    ignored = [str(entry) for key in _IGNORE_LISTS for entry in own.listed(key) or []]

    def format_of(pattern: str) -> str:
        return "bf16" if _in_most_layers(pattern, ignored, shape.layers) else name

    mlps = format_of(r"shared_experts?(?!_gate)") if shape.expert_layers else name
    return Formats(format_of(r"(self|linear)_attn(?!.*norm)"), mlps, name)


def states_quantised_kv(config: Config) -> bool:
    own = config.section("quantization_config", config.get("quantization_config") or {})
    return bool(own.get("kv_cache_scheme") or own.get("kv_cache_quant_algo"))


def _format(own: Config) -> str | None:
    for key in ("quant_algo", "quant_method"):
        if name := _BY_NAME.get(str(own.get(key)).lower()):
            return name
    found = {_by_bits(bits, kind) for bits, kind in _widths(own)}
    return found.pop() if len(found) == 1 else None


def _widths(own: Config) -> Iterator[tuple[Any, Any]]:
    """Bits and type: of GPTQ and AWQ, of bitsandbytes, and of each group of compressed-tensors."""
    if bits := own.get("bits") or own.get("w_bit"):
        yield bits, "int"
    elif own.get("load_in_4bit") or own.get("load_in_8bit"):
        yield 4 if own.get("load_in_4bit") else 8, "int"
    for group in own.section("config_groups", own.get("config_groups") or {}).data.values():
        weights = own.section("weights", own.section("config_groups", group).get("weights") or {})
        yield weights.get("num_bits"), weights.get("type")


def _by_bits(bits: Any, kind: Any) -> str | None:
    if bits == 4:
        return "fp4" if kind == "float" else "int4"
    return "fp8" if bits == 8 else None  # int8 has the same size and peak rate


def _in_most_layers(pattern: str, modules: list[str], layers: int) -> bool:
    """Whether the list names this part of every layer at once, or of over half of them singly."""
    named = set()
    for module in modules:
        if re.search(pattern, module[:200]) and not re.search("vis|audio|mtp", module):
            if not (layer := re.search(r"layers\.(\d+)", module)):
                return True
            named.add(layer[1])
    return len(named) > layers / 2
