"""The scenario's keys for the engine and its decode loop: drafts, KV groups and tiers."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from testbed.scenario import limits
from testbed.scenario.fields import NOT_BOOL, Count, Milliseconds, Name, Positive, Section, Share

Bandwidth = Annotated[Positive, Field(ge=1e-3)]
_NAMES_CODE = ("_cls", "_class", "_path", "_backend", "_processors", "_plugin", "_plugins")


class EngineSection(Section):
    """The scheduler and KV manager that a run uses."""

    kind: Literal["builtin", "vllm", "sglang"] = "builtin"
    """Ours, or the vLLM or SGLang that Python imports."""
    args: dict[str, Any] = {}
    """For the engine's own configuration. One that names code needs `--allow-plugins`."""

    @model_validator(mode="before")
    @classmethod
    def _bare_kind(cls, data: Any) -> Any:
        return {"kind": data} if isinstance(data, str) else data

    def plugins(self) -> list[str]:
        """The arguments that would make the engine load code."""
        return list(_code_in(self.args))


def _code_in(value: object) -> Iterator[str]:
    if isinstance(value, dict):
        for key, item in value.items():
            if item and str(key).endswith(_NAMES_CODE):
                yield f"{key}={item}"
            else:
                yield from _code_in(item)
    elif isinstance(value, list):
        for item in value:
            yield from _code_in(item)


class Speculative(Section):
    """Each step verifies draft tokens. That changes time, and never tokens."""

    draft_tokens: Annotated[int, Field(ge=1, le=32), NOT_BOOL]
    """The most drafts for a sequence in a step."""
    acceptance: Share | list[Share] | None = None
    """The chance that a draft is right, given that those before it were; or one for each place."""
    method: Literal["ngram"] | None = None
    """In place of `acceptance`: look drafts up in the sequence's own tokens."""

    @model_validator(mode="after")
    def _one_proposer(self) -> Self:
        if (self.acceptance is None) == (self.method is None):
            raise ValueError("needs exactly one of acceptance and method")
        if isinstance(self.acceptance, list) and len(self.acceptance) != self.draft_tokens:
            given = len(self.acceptance)
            raise ValueError(f"acceptance has {given} places, but there are {self.draft_tokens}")
        return self

    def by_place(self) -> tuple[float, ...] | None:
        """The acceptance of each draft; None for n-gram lookup."""
        if isinstance(self.acceptance, list):
            return tuple(self.acceptance)
        return None if self.acceptance is None else (self.acceptance,) * self.draft_tokens


class Window(Section):
    """Layers with sliding-window attention."""

    window: Count
    """A query at position p reads positions `p - window + 1` to `p`."""


KvGroup = Literal["full", "mamba"] | Window


class Tier(Section):
    """A cache of KV blocks below the device, and the link to it. Each replica has its own."""

    name: Name
    """Its key in `cached_tokens_by_tier`."""
    num_blocks: Annotated[int, Field(ge=1, le=limits.POOL_BLOCKS), NOT_BOOL] | None = None
    """Blocks of the pool's `block_size`."""
    memory_gib: Positive | None = None
    """In place of `num_blocks`: its memory, for the model of `pool.model` or `cost.model`."""
    gb_per_s: Bandwidth | None = None
    """The bandwidth each way, which the transfers under way share; by default unlimited."""
    latency_ms: Milliseconds = 0.0
    """The fixed time of a transfer."""
    failure_rate: Share = 0.0
    """The share of loads and stores that fail."""

    @model_validator(mode="after")
    def _one_size(self) -> Self:
        if (self.num_blocks is None) == (self.memory_gib is None):
            raise ValueError("needs exactly one of num_blocks and memory_gib")
        return self


def _distinct_names(tiers: list[Tier]) -> list[Tier]:
    names = ["device", "prefill", *(tier.name for tier in tiers)]
    if len(set(names)) < len(names):
        raise ValueError("each tier needs a name of its own, other than device and prefill")
    return tiers


Tiers = Annotated[list[Tier], Field(max_length=4), AfterValidator(_distinct_names)]
