"""The scenario's keys for random lengths."""

from typing import Annotated, Literal, Self

from pydantic import Discriminator, Field, Tag, model_validator

from testbed.scenario import limits
from testbed.scenario.fields import NOT_BOOL, Positive, Section, TokenCount

MeanLength = Annotated[float, Field(ge=0.001, le=limits.SEQUENCE_TOKENS), NOT_BOOL]

_NEEDED = {
    "uniform": ("max",),
    "normal": ("mean", "std"),
    "lognormal": ("mean", "std"),
    "exponential": ("mean",),
    "zipf": ("max", "exponent"),
    "choice": ("values",),
}


class Distribution(Section):
    """Random lengths. Each kind takes the keys that name it; all keep within `min` and `max`."""

    kind: Literal["uniform", "normal", "lognormal", "exponential", "zipf", "choice"] = "uniform"
    """The shape."""
    min: TokenCount = 1
    """The least value."""
    max: TokenCount | None = None
    """The greatest value; `uniform` and `zipf` need it."""
    mean: MeanLength | None = None
    """For `normal`, `lognormal` and `exponential`: the mean before `min` and `max` apply."""
    std: MeanLength | None = None
    """For `normal` and `lognormal`: the standard deviation of the lengths."""
    exponent: Annotated[float, Field(gt=0, le=100), NOT_BOOL] | None = None
    """For `zipf`: the k-th length from `min` has weight 1 / k to this power."""
    values: Annotated[list[TokenCount], Field(min_length=1)] | None = None
    """For `choice`: the lengths."""
    weights: list[Positive] | None = None
    """For `choice`: one weight a value; by default all are equal."""

    @classmethod
    def keys_of(cls, kind: str) -> set[str]:
        return {"kind", "min", "max", *_NEEDED.get(kind, ()), *["weights"] * (kind == "choice")}

    @model_validator(mode="after")
    def _keys_fit_kind(self) -> Self:
        needed, allowed = _NEEDED[self.kind], self.keys_of(self.kind)
        for key, value in self:
            if value is None and key in needed:
                raise ValueError(f"kind {self.kind} needs {key}")
            if value is not None and key not in allowed:
                raise ValueError(f"kind {self.kind} takes no {key}")
        if self.max is not None and self.min > self.max:
            raise ValueError(f"min {self.min} is above max {self.max}")
        if self.weights is not None and len(self.weights) != len(self.values or []):
            raise ValueError("needs as many weights as values")
        return self


Length = Annotated[
    Annotated[TokenCount, Tag("<number>")] | Annotated[Distribution, Tag("<distribution>")],
    Discriminator(lambda x: "<distribution>" if isinstance(x, dict | Distribution) else "<number>"),
]
