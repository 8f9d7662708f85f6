"""The base class and the field types that all sections of a scenario share."""

import re
from collections.abc import Callable
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from testbed.scenario import limits

_PLUGIN = re.compile(r"[^\W\d][\w.]*:[^\W\d][\w.]*")


class Section(BaseModel):
    """A mapping in a scenario: immutable, and strict about its keys."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        use_attribute_docstrings=True,
        defer_build=True,
    )

    @model_validator(mode="before")
    @classmethod
    def _empty_means_default(cls, data: Any) -> Any:
        if isinstance(data, dict):
            known = cls.model_fields
            return {key: item for key, item in data.items() if item is not None or key not in known}
        return data


class PluginName(str):
    """A `MODULE:NAME`. It has a type of its own so that `Scenario.plugins` finds every one."""

    __slots__ = ()


def builtin_or_plugin(*builtins: str) -> AfterValidator:
    """Validate a string that names either one of our parts or a user's as `MODULE:NAME`."""

    def check(name: str) -> str:
        if name in builtins:
            return name
        if _PLUGIN.fullmatch(name):
            return PluginName(name)
        raise ValueError(f"should be {' or '.join((*builtins, 'MODULE:NAME'))}")

    return AfterValidator(check)


def default_kind(kind: str) -> BeforeValidator:
    """Let a section that comes in several kinds leave its `kind` out."""
    fill: Callable[[Any], Any] = lambda data: (  # noqa: E731
        {"kind": kind, **data} if isinstance(data, dict) else data
    )
    return BeforeValidator(fill)


def _no_bool(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


NOT_BOOL = BeforeValidator(_no_bool)

Integer = Annotated[int, Field(ge=-(2**31), lt=2**31), NOT_BOOL]
Natural = Annotated[int, Field(ge=0, lt=2**31), NOT_BOOL]
Count = Annotated[int, Field(ge=1, lt=2**31), NOT_BOOL]
TokenId = Natural
TokenCount = Annotated[int, Field(ge=1, le=limits.SEQUENCE_TOKENS), NOT_BOOL]
Seed = Annotated[int, Field(ge=0, lt=2**64), NOT_BOOL]
Number = Annotated[float, NOT_BOOL]
Positive = Annotated[float, Field(gt=0), NOT_BOOL]
Share = Annotated[float, Field(ge=0, le=1), NOT_BOOL]
Milliseconds = Annotated[float, Field(ge=0, le=limits.TIME_MS), NOT_BOOL]
Name = Annotated[str, Field(min_length=1, max_length=limits.NAME_CHARACTERS)]
Plugin = Annotated[str, builtin_or_plugin()]


def to_ns(milliseconds: float) -> int:
    """Simulated time is whole nanoseconds."""
    return round(milliseconds * 1_000_000)
