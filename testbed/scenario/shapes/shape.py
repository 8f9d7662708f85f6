"""The sizes of a decoder that decide its memory and the time of its steps."""

from dataclasses import dataclass, field
from typing import NamedTuple


class Indexer(NamedTuple):
    """Sparse attention scores the whole context with these heads, which share one small key."""

    heads: int = 0
    key_values: int = 0


class Attention(NamedTuple):
    """One layer that looks at earlier tokens."""

    heads: int
    kv_heads: int
    head_values: int  # the numbers that a KV head keeps for each token
    decode_products: int  # a query head's multiplications for each token of context
    prefill_products: int  # fewer under latent attention, which expands its KV for a prefill
    window: int | None = None
    owns_kv: bool = True  # or else it reads an earlier layer's
    top_k: int | None = None  # under sparse attention, the most tokens that a query reads
    indexer: Indexer = Indexer()

    def values_per_gpu(self, gpus: int) -> int:
        """A KV head cannot be split, so with more GPUs than heads several keep the same one."""
        return -(-self.kv_heads // gpus) * self.head_values


class Recurrent(NamedTuple):
    """A Mamba, linear-attention or convolution layer, whose state does not grow."""

    weights: int
    state_bytes: int


class Experts(NamedTuple):
    """The routed experts of one layer."""

    total: int = 0
    active: int = 0
    weights_each: int = 0


@dataclass
class ModelShape:
    """Weights are counted over the whole model. Biases are left out."""

    hidden: int
    vocab_size: int
    context_length: int | None
    layers: int = 0
    blocks: int = 0  # attention, recurrent and feed-forward parts; most layers have two
    lookup_weights: int = 0  # tables of which a token reads one row, unless they are the head too
    mixer_weights: int = 0  # of attention and recurrent layers
    mlp_weights: int = 0  # what every token passes through: dense MLPs, shared experts, routers
    experts: Experts = field(default_factory=Experts)
    expert_layers: int = 0
    attention: list[Attention] = field(default_factory=list)
    state_bytes: int = 0  # of one sequence

    @property
    def head_weights(self) -> int:
        return self.hidden * self.vocab_size

    @property
    def expert_weights(self) -> int:
        return self.expert_layers * self.experts.total * self.experts.weights_each

    @property
    def parameters(self) -> int:
        norms = (self.blocks + 1) * self.hidden
        layers = self.mixer_weights + self.mlp_weights + self.expert_weights
        return self.lookup_weights + self.head_weights + layers + norms

    @property
    def active_parameters(self) -> int:
        idle = self.experts.total - self.experts.active
        return self.parameters - self.expert_layers * idle * self.experts.weights_each
