"""The scenario: everything that decides a run, apart from the back end."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal, Self

from pydantic import Field, WithJsonSchema, WrapValidator, model_validator

from testbed.scenario import limits
from testbed.scenario.cost_schema import CostSection, Roofline, as_of_version_1
from testbed.scenario.deployment import Deployment
from testbed.scenario.engine_schema import EngineSection, KvGroup, Speculative, Tiers
from testbed.scenario.fields import (
    NOT_BOOL,
    Count,
    Milliseconds,
    Name,
    Part,
    PathText,
    Plugin,
    PluginName,
    Positive,
    Section,
    Seed,
    Share,
    TokenId,
    default_kind,
    named_part,
)
from testbed.scenario.presets import model_shape
from testbed.scenario.request_schema import Sampling
from testbed.scenario.serving_schema import ServingSections
from testbed.scenario.workload_schema import WorkloadSection

DEFAULT_BLOCKS = 28_000
AUTO_BLOCKS = 0  # until `Draft.validate` has worked them out
_BLOCKS = {"type": "integer", "minimum": 1, "maximum": limits.POOL_BLOCKS}
BlocksOrAuto = Annotated[
    int,
    Field(ge=1, le=limits.POOL_BLOCKS),
    NOT_BOOL,
    WrapValidator(lambda value, as_number: AUTO_BLOCKS if value == "auto" else as_number(value)),
    WithJsonSchema({"anyOf": [_BLOCKS, {"const": "auto"}]}),
]
Vocabulary = Annotated[int, Field(ge=2, le=limits.VOCABULARY), NOT_BOOL]


class ModelOptions(Section):
    """The keys that all kinds of model share."""

    permute_logits: bool = False
    """Hand the sampler its rows out of order, through `indices`. Tokens do not change."""
    kv_groups: Annotated[list[KvGroup], Field(min_length=1, max_length=8)] = ["full"]
    """The kinds of layer, each with its own block table: `full`, `{window: N}` or `mamba`."""


class SyntheticModel(ModelOptions):
    """Heavy-tailed logits made from the KV that is read back through the block table."""

    kind: Literal["synthetic"] = "synthetic"
    vocab_size: Vocabulary = 256
    """Logits in a row."""
    end_token: TokenId | None = None
    """A token that ends a sequence; by default there is none."""
    end_rate: Share = 0.0
    """The share of rows in which the end token dominates."""

    @model_validator(mode="after")
    def _end_token_exists(self) -> Self:
        if self.end_token is None and self.end_rate:
            raise ValueError("end_rate needs an end_token")
        if self.end_token is not None and self.end_token >= self.vocab_size:
            raise ValueError(f"end_token {self.end_token} is outside the vocabulary")
        return self


class LengthsModel(ModelOptions):
    """No logits and no sampling, for capacity studies. The pool is the real one."""

    kind: Literal["lengths"] = "lengths"
    vocab_size: Vocabulary = limits.VOCABULARY
    """Prompt ids lie below this."""


class HfModel(ModelOptions):
    """A Hugging Face causal model whose keys and values live in the pool's blocks."""

    kind: Literal["hf"] = "hf"
    name: Name
    """The model's name on the hub, or its folder."""
    save_logits: PathText | None = None
    """Write the rows of logits to this `.npy` file, for `testbed bench sampler`."""


ModelSection = Annotated[
    SyntheticModel | LengthsModel | HfModel, Field(discriminator="kind"), default_kind("synthetic")
]


class PoolSection(Section):
    """The KV block pool of each replica."""

    num_blocks: BlocksOrAuto = DEFAULT_BLOCKS
    """Usable blocks, or `auto` for as many as the roofline's GPUs have room for."""
    memory_gib: Positive | None = None
    """In place of `num_blocks`: KV memory, for the model of `pool.model` or `cost.model`."""
    model: PathText | None = None
    """For `memory_gib`: a model preset or the path of a `config.json`."""
    block_size: Annotated[int, Field(ge=1, le=limits.BLOCK_TOKENS), NOT_BOOL] = 16
    """Tokens in a block."""
    prefix_cache: bool = True
    """Keep full blocks for later requests with the same prefix."""
    eviction: Annotated[Part, named_part("lru", "lfu")] = "lru"
    """Which cached block goes first: `lru`, `lfu` or `MODULE:NAME`."""
    hash_bits: Annotated[int, Field(ge=1, le=64), NOT_BOOL] = 64
    """Fewer bits make cache keys collide, to test that a collision never serves wrong KV."""
    plugin: Annotated[Part, named_part()] | None = None
    """Your own pool, as `MODULE:NAME`."""
    tiers: Tiers = []
    """Caches below the device, nearest first."""

    @model_validator(mode="after")
    def _one_size(self) -> Self:
        if self.memory_gib is not None and "num_blocks" in self.model_fields_set:
            raise ValueError("give num_blocks or memory_gib, not both")
        tokens = self.num_blocks * self.block_size
        if self.memory_gib is None and tokens > limits.POOL_TOKENS:
            raise ValueError(f"{tokens:,} token slots are over the limit of {limits.POOL_TOKENS:,}")
        return self


class SchedulerSection(Section):
    """Continuous batching with chunked prefill."""

    max_num_seqs: Annotated[int, Field(ge=1, le=limits.RUNNING_SEQUENCES), NOT_BOOL] = 256
    """The most sequences that run at once."""
    max_num_batched_tokens: Count = 2048
    """The most tokens in a step."""
    policy: Annotated[
        Part, named_part("fcfs", "priority", "sjf", "longest_prefix", "fair_share")
    ] = "fcfs"
    """`fcfs`, `priority`, `sjf`, `longest_prefix`, `fair_share` or `MODULE:NAME`."""
    preemption: Annotated[Part, named_part("last_admitted", "lowest_priority")] = "last_admitted"
    """Whom to preempt: `last_admitted`, `lowest_priority` or `MODULE:NAME`."""
    steps_in_flight: Annotated[int, Field(ge=1, le=2), NOT_BOOL] = 1
    """2 plans each step while the one before it runs, as vLLM's async scheduling does."""
    max_model_len: Annotated[int, Field(ge=2, lt=2**31), NOT_BOOL] | None = None
    """The most tokens of prompt and output. A prompt that leaves no room is `rejected`."""
    graph_sizes: list[Annotated[int, Field(ge=1, le=limits.RUNNING_SEQUENCES), NOT_BOOL]] = []
    """Pad decode batches to these sizes; on a GPU each size is a captured CUDA graph."""
    max_span: Count | None = None
    """The most steps that are planned at once; 1 steps one by one. Results do not depend on it."""


class Goodput(Section):
    """Latency limits. A sequence that breaks one, or does not complete, is a miss."""

    ttft_ms: Milliseconds | None = None
    """The longest time to the first token."""
    tpot_ms: Milliseconds | None = None
    """The longest mean time for each later token."""
    e2e_ms: Milliseconds | None = None
    """The longest time from arrival to the end."""


class Expect(Section):
    """What a run must show, or else it exits 1. Each entry is a value, or `{min, max}`."""

    summary: dict[str, Any] = {}
    """By dotted key of the summary, such as `outcomes.aborted`."""
    requests: dict[str, dict[str, Any] | list[dict[str, Any]]] = {}
    """By id, columns of `requests.parquet`: one mapping for all of its rows, or one for each."""


class Scenario(ServingSections):
    """Everything that decides a run, apart from the back end."""

    version: Annotated[Literal[1, 2], NOT_BOOL] = 2
    """The version of this format. 1 keeps the step times of the first release."""
    description: str | None = None
    """Free text."""
    seed: Seed = 0
    """Decides generated streams and each request's default seed."""
    engine: EngineSection = Field(default_factory=EngineSection)
    """Whose scheduler runs."""
    model: ModelSection = Field(default_factory=SyntheticModel)
    """Where logits come from."""
    pool: PoolSection = Field(default_factory=PoolSection)
    """The KV block pool."""
    scheduler: SchedulerSection = Field(default_factory=SchedulerSection)
    """How steps are planned."""
    speculative: Speculative | None = None
    """Speculative decoding."""
    cost: CostSection = Field(default_factory=Roofline)
    """How long a step takes."""
    sampling: Sampling = Field(default_factory=Sampling)
    """Defaults for every request."""
    sampler: Plugin | None = None
    """Your own sampler, as `MODULE:NAME`."""
    workload: WorkloadSection
    """The requests."""
    goodput: Goodput | None = None
    """Latency limits for the summary's `goodput`."""
    faults: list[Name] = []
    """Planted faults, by their names in `testbed faults`."""
    checks: Literal["cheap", "full"] = "cheap"
    """`full` checks every invariant after every step. It is slow in a large pool."""
    expect: Expect | None = None
    """What the run must show."""

    @model_validator(mode="before")
    @classmethod
    def _defaults_of_its_version(cls, data: Any) -> Any:
        if isinstance(data, dict) and str(data.get("version")) in ("1", "1.0"):
            return data | {"cost": as_of_version_1(data.get("cost"))}
        return data

    def deployment(self) -> Deployment:
        """Of the preset or `config.json` that the pool names, or else the cost model."""
        return Deployment.of(self._roofline(), self.pool.model)

    def kv_bytes_per_token(self) -> int:
        """What a token takes in a block of that model, for sizes and links that are in bytes."""
        if self.version == 1:
            return model_shape(self.pool.model or self._roofline().model).kv_bytes_per_token
        sizes, groups = self.deployment().kv_bytes_by_window(), self.model.kv_groups
        if groups != ["full"]:
            return sum(sizes.values()) // len(groups)
        return sizes.get(None) or sum(sizes.values())

    def _roofline(self) -> Roofline:
        return self.cost if isinstance(self.cost, Roofline) else Roofline()

    def on_prefill_side(self) -> "Scenario":
        """As the prefill replicas see it."""
        given = self.replicas.prefill_settings.model_dump(exclude_none=True)
        pool = self.pool.model_copy(
            update={"num_blocks": given.pop("num_blocks", self.pool.num_blocks)}
        )
        scheduler = self.scheduler.model_copy(update=given)
        return self.model_copy(update={"pool": pool, "scheduler": scheduler})

    def plugins(self) -> list[str]:
        """Every `MODULE:NAME` that running this scenario would import."""
        return [*_plugins_in(self), *self.engine.plugins()]


def _plugins_in(value: object) -> Iterator[str]:
    if isinstance(value, PluginName):
        yield str(value)
    elif isinstance(value, Section) and not isinstance(value, WorkloadSection):
        for _, item in value:
            yield from _plugins_in(item)
    elif isinstance(value, list):
        for item in value:
            yield from _plugins_in(item)
