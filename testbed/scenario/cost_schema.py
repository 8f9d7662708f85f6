"""The scenario's keys for cost models."""

from typing import Annotated, Literal

from pydantic import Field

from testbed.scenario.fields import NOT_BOOL, Name, PathText, Section, default_kind

StepMs = Annotated[float, Field(ge=0, le=3_600_000), NOT_BOOL]
Efficiency = Annotated[float, Field(ge=0.001, le=1), NOT_BOOL]
Rate = Annotated[float, Field(ge=0.001, le=1e9), NOT_BOOL]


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
    tensor_parallel: Annotated[int, Field(ge=1, le=1024), NOT_BOOL] = 1
    """GPUs that share each step evenly. Their communication is not priced."""
    compute_efficiency: Efficiency = 0.7
    """The share of peak arithmetic that kernels reach."""
    memory_efficiency: Efficiency = 0.8
    """The share of peak bandwidth that kernels reach."""
    overhead_ms: StepMs = 0.5
    """Added to every step."""


class Tables(PricedSteps):
    """Measured kernel times in LLMServingSim's profile format."""

    kind: Literal["tables"] = "tables"
    path: PathText
    """The folder with `dense.csv`, `per_sequence.csv` and `attention.csv`."""
    layers: Annotated[int, Field(ge=1, le=10_000), NOT_BOOL]
    """The model's layers."""
    overhead_ms: StepMs = 0.0
    """Added to every step."""


CostSection = Annotated[
    Constant | Roofline | Tables, Field(discriminator="kind"), default_kind("roofline")
]
