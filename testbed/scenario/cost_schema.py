"""The scenario's keys for cost models."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from testbed.scenario.fields import NOT_BOOL, Count, Name, PathText, Section, default_kind

StepMs = Annotated[float, Field(ge=0, le=3_600_000), NOT_BOOL]
Efficiency = Annotated[float, Field(ge=0.001, le=1), NOT_BOOL]
Rate = Annotated[float, Field(ge=0.001, le=1e9), NOT_BOOL]
Gpus = Annotated[int, Field(ge=1, le=1024), NOT_BOOL]


class GpuLink(Section):
    """What the all-reduces of tensor parallelism run over."""

    gb_per_s: Rate
    """The bandwidth of a GPU, in one direction."""
    latency_us: Annotated[float, Field(ge=0, le=1e6), NOT_BOOL] = 0.0
    """The time of one hop, however little it carries."""


class SamplerCost(Section):
    """The sampler's share of a step, taken from saved benchmark results."""

    path: PathText
    """A file saved by `testbed bench sampler`, relative to the scenario."""
    where: dict[str, str | float] = {}
    """Column values that pick one series from it, so that one time is left for each row count."""


class PricedSteps(Section):
    """The keys that all cost models share."""

    sampler: SamplerCost | None = None
    """Add measured sampler times. Under `tables` they replace the tables' own."""


class Constant(PricedSteps):
    """Every step takes the same time."""

    kind: Literal["constant"] = "constant"
    step_ms: Annotated[float, Field(ge=1e-6, le=3_600_000), NOT_BOOL] = 10.0
    """The time of a step."""


class Roofline(PricedSteps):
    """Each part of a step is bound by either arithmetic or memory traffic."""

    kind: Literal["roofline"] = "roofline"
    gpu: Name = "h100"
    """A GPU preset."""
    model: PathText = "llama-3.1-8b"
    """A model preset, or the path of a Hugging Face `config.json`."""
    tflops: Rate | None = None
    """Dense 16-bit TFLOP/s, in place of the preset's."""
    bandwidth_gb_s: Rate | None = None
    """Memory bandwidth in GB/s, in place of the preset's."""
    tensor_parallel: Gpus = 1
    """The GPUs of a replica, which share each step."""
    link: GpuLink | None = None
    """Between those GPUs; by default the preset's NVLink or PCIe."""
    weights: Literal["bf16", "fp8", "fp4", "int4"] | None = None
    """The format of the layers' weights; by default what the config says."""
    kv: Literal["bf16", "fp8"] | None = None
    """The format of the KV; by default `bf16`."""
    compute_efficiency: Efficiency = 0.581
    """The share of peak arithmetic that kernels reach."""
    memory_efficiency: Efficiency = 0.871
    """The share of peak bandwidth that kernels reach."""
    overhead_ms: StepMs = 0.2
    """The host's time for a step. With two steps in flight it hides behind the GPU's."""


class Tables(PricedSteps):
    """Measured kernel times in LLMServingSim's profile format."""

    kind: Literal["tables"] = "tables"
    path: PathText
    """The folder with `dense.csv` and the other tables, or the one above with `meta.yaml`."""
    layers: Annotated[int, Field(ge=1, le=10_000), NOT_BOOL]
    """The model's layers."""
    hidden_size: Count | None = None
    """The model's width, for the size of an all-reduce."""
    tensor_parallel: Gpus | None = None
    """The GPUs of a replica; by default what the folder's name says, as in `tp2`."""
    link: GpuLink | None = None
    """Between those GPUs. Without it their communication is not priced."""
    overhead_ms: StepMs = 0.0
    """The host's time for a step. With two steps in flight it hides behind the GPU's."""

    @model_validator(mode="after")
    def _link_has_a_size(self) -> Self:
        if self.link and not self.hidden_size:
            raise ValueError("link needs hidden_size, which sets the size of an all-reduce")
        return self


def as_of_version_1(cost: Any) -> Any:
    """A section's data with the defaults of that version."""
    if not isinstance(cost, dict | None):
        return cost
    given = {key: value for key, value in (cost or {}).items() if value is not None}
    if given.get("kind", "roofline") != "roofline":
        return cost
    return {"compute_efficiency": 0.7, "memory_efficiency": 0.8, "overhead_ms": 0.5} | given


CostSection = Annotated[
    Constant | Roofline | Tables, Field(discriminator="kind"), default_kind("roofline")
]
