"""Checked access to the keys of a Hugging Face `config.json`."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NoReturn

from testbed.core.errors import InputError
from testbed.scenario import limits
from testbed.traces.text import read_text

MOST_LAYERS = 10_000

# The names that other families have for the same key.
_SPELLINGS = {
    "hidden_size": ("n_embd", "n_embed", "d_model"),
    "num_hidden_layers": ("n_layer", "num_layers"),
    "num_attention_heads": ("n_head",),
    "num_key_value_heads": ("num_attention_groups",),
    "intermediate_size": ("n_inner", "ffn_dim", "ffn_hidden_size"),
    "max_position_embeddings": ("n_positions", "model_max_length"),
    "layer_types": ("layers_block_type",),
    "num_experts": ("n_routed_experts", "num_local_experts", "moe_num_experts"),
    "num_experts_per_tok": (
        "num_experts_per_token",
        "moe_topk",
        "moe_top_k",
        "moe_k",
        "top_k_experts",
    ),
    "moe_latent_size": ("routed_expert_hidden_size",),
    "share_expert_dim": ("share_expert_dims",),
    "num_shared_experts": ("n_shared_experts", "moe_num_shared_experts"),
    "mamba_d_state": ("ssm_state_size", "state_size"),
    "mamba_n_groups": ("n_groups",),
    "mamba_n_heads": ("mamba_num_heads", "num_heads"),
    "mamba_expand": ("expand",),
    "mamba_dt_rank": ("time_step_rank",),
}
_TEXT_MODELS = ("text_config", "llm_config", "language_config")


def read_json(path: Path) -> dict[str, Any]:
    text = read_text(path, limits.SCENARIO_BYTES)
    try:
        data = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}:{getattr(error, 'lineno', 1)}: not JSON: {error}") from None
    if not isinstance(data, dict):
        raise InputError(f"{path}: should hold a JSON object")
    return data


class Config:
    """The text model's keys. It remembers which were read, so that the rest can be judged."""

    def __init__(self, data: Mapping[str, Any], source: str) -> None:
        self.outer = dict(data)
        if isinstance(data.get("thinker_config"), dict):  # of Qwen's omni models
            data = {**data, **data["thinker_config"]}
        inner = next((data[key] for key in _TEXT_MODELS if isinstance(data.get(key), dict)), None)
        if inner is not None:
            shared = ("model_type", "tie_word_embeddings", "quantization_config")
            data = {key: data[key] for key in shared if key in data} | inner
        self.data, self.source = dict(data), source
        self.defaults: Mapping[str, Any] = {}
        self._read: set[str] = set()

    def refuse(self, key: str, problem: str) -> NoReturn:
        raise InputError(f"{self.source}: {self._spelling(key)} {problem}")

    def get(self, key: str) -> Any:
        """The file's value, or else the family's default, or else None."""
        self._read.add(key)
        return self.data.get(self._spelling(key), self.defaults.get(key))

    def size(self, key: str, if_null: int | None = None) -> int:
        """A key that is left out is refused unless the family has a default, since they differ."""
        value = self.get(key)
        if value is None and self._spelling(key) not in self.data and key not in self.defaults:
            self.refuse(key, "is missing")
        return if_null if value is None and if_null is not None else self.whole(key, value)

    def count(self, key: str) -> int:
        """A size that may be 0 or null."""
        return 0 if self.get(key) == 0 else self.size(key, if_null=0)

    def optional(self, key: str) -> int | None:
        value = self.get(key)
        return self.whole(key, value) if value else None

    def whole(self, key: str, value: object) -> int:
        if isinstance(value, list) and value and value.count(value[0]) == len(value):
            value = value[0]  # given for each layer
        if not re.fullmatch(r"[1-9][0-9]{0,8}(\.0)?", str(value)):
            self.refuse(key, f"should be a positive whole number, not {value!r:.60}")
        return int(float(str(value)))

    def flag(self, key: str) -> bool:
        if (value := self.get(key)) not in (None, True, False):
            self.refuse(key, f"should be true or false, not {value!r:.60}")
        return bool(value)

    def listed(self, key: str) -> list[Any] | None:
        if not isinstance(value := self.get(key), list | None):
            self.refuse(key, "should be a list")
        return value

    def section(self, key: str, value: object) -> "Config":
        if not isinstance(value, dict):
            self.refuse(key, "should hold a JSON object")
        return Config(value, f"{self.source}: {key}")

    def allow(self, *keys: str) -> None:
        """Count these as read."""
        self._read.update(keys)

    def is_unread(self, key: str) -> bool:
        return key not in self._read and bool(self.data.get(self._spelling(key)))

    def unread(self) -> dict[str, Any]:
        read = {name for key in self._read for name in (key, *_SPELLINGS.get(key, ()))}
        return {key: value for key, value in self.data.items() if value and key not in read}

    def _spelling(self, key: str) -> str:
        given = [name for name in (key, *_SPELLINGS.get(key, ())) if name in self.data]
        return next((name for name in given if self.data[name] is not None), [*given, key][0])
