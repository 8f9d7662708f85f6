"""A model on the GPUs of one replica: its bytes, and the room that is left for KV."""

import math
from dataclasses import dataclass
from functools import cache

from testbed.scenario.cost_schema import Roofline
from testbed.scenario.presets import Gpu, gpu_preset, model_config, model_name, names_file
from testbed.scenario.shapes.layers import read_shape
from testbed.scenario.shapes.quantisation import KV_BYTES, WEIGHT_BYTES, Formats, read_formats
from testbed.scenario.shapes.shape import ModelShape

MEMORY_SHARE = 0.9  # vLLM's `gpu_memory_utilization`
ACTIVATION_BYTES = 2**30


@dataclass(frozen=True)
class Deployment:
    model: ModelShape
    weights: Formats
    kv: str
    gpu: Gpu
    gpus: int

    @classmethod
    def of(cls, section: Roofline, model: str | None = None) -> "Deployment":
        """With another `model` in place of the section's, if one is given."""
        model = model or section.model
        shape, formats = (_read if names_file(model) else _read_preset)(model, section.weights)
        gpu = gpu_preset(section.gpu)
        return cls(shape, formats, section.kv or "bf16", gpu, section.tensor_parallel)

    @property
    def dense_bytes(self) -> float:
        """Of the layers' weights that every step reads."""
        mixers = self.model.mixer_weights * WEIGHT_BYTES[self.weights.mixers]
        return mixers + self.model.mlp_weights * WEIGHT_BYTES[self.weights.mlps]

    @property
    def weight_bytes(self) -> float:
        experts = self.model.expert_weights * WEIGHT_BYTES[self.weights.experts]
        return (
            2 * (self.model.lookup_weights + self.model.head_weights) + self.dense_bytes + experts
        )

    @property
    def memory_bytes(self) -> float:
        return self.gpus * self.gpu.memory_gib * 2**30

    def kv_bytes_by_window(self, gpus: int = 1) -> dict[int | None, int]:
        """What a token takes on each of `gpus`, in the layers of each window."""
        sizes: dict[int | None, int] = {}
        for layer in self.model.attention:
            values = layer.values_per_gpu(gpus) + layer.indexer.key_values
            size = layer.owns_kv * values * KV_BYTES[self.kv]
            sizes[layer.window] = sizes.get(layer.window, 0) + size
        return sizes

    @property
    def kv_bytes_per_token(self) -> int:
        """By how much a long context grows, which is in the layers without a window."""
        return self.kv_bytes_by_window().get(None, 0)

    @property
    def room_bytes(self) -> float:
        """What a server leaves for KV and recurrent states, on all GPUs together."""
        return MEMORY_SHARE * self.memory_bytes - self.weight_bytes - self.gpus * ACTIVATION_BYTES

    def why_it_does_not_fit(self, section: Roofline) -> str | None:
        if self.room_bytes > 0:
            return None
        return (
            f"{model_name(section.model)} does not fit on {self.gpus} {section.gpu}: its "
            f"{self.weights.name} weights take {self.weight_bytes / 1e9:,.1f} GB of the "
            f"{self.memory_bytes / 1e9:,.1f} GB, which leaves no room for KV"
        )

    def states_that_fit(self, sequences: int) -> int:
        """Recurrent states get at most half of the room."""
        if not self.model.state_bytes:
            return sequences
        return min(sequences, max(int(self.room_bytes / 2 / self.model.state_bytes), 0))

    def kv_room_per_gpu(self, sequences: int) -> float:
        states = self.states_that_fit(sequences) * self.model.state_bytes
        return max(self.room_bytes - states, 0) / self.gpus

    def tokens_that_fit(self, sequences: int) -> float:
        """A window's layers need room for that many tokens, or for all windows if that is less."""
        sizes = self.kv_bytes_by_window(self.gpus)
        room, growth = self.kv_room_per_gpu(sequences), sum(sizes.values())
        for window in sorted(filter(None, sizes)):
            if room < growth * window * sequences or growth == sizes[window]:
                break
            room -= sizes[window] * window * sequences
            growth -= sizes[window]
        return room / growth if growth else math.inf


def _read(model: str, weights: str | None) -> tuple[ModelShape, Formats]:
    config = model_config(model)
    shape = read_shape(config)
    return shape, read_formats(config, shape, weights)


_read_preset = cache(_read)
