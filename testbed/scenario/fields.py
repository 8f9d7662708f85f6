"""The base class and the field types that all sections of a scenario share."""

import re
from collections.abc import Callable
from typing import Annotated, Any, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Discriminator,
    Field,
    Tag,
    model_validator,
)

from testbed.scenario import limits
from testbed.traces import spelling

Place = tuple[str | int, ...]  # the keys and indices that lead to a value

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

    @model_validator(mode="wrap")
    @classmethod
    def _no_point_in_a_count(cls, data: Any, validate: Callable[[Any], Self]) -> Self:
        section = validate(data)
        for key, item in data.items() if isinstance(data, dict) else ():
            text = item.text if isinstance(item, SpelledFloat) else item
            doubtful = isinstance(text, str) and "." in text and spelling.could_be_thousands(text)
            if doubtful and type(getattr(section, key)) is int:
                raise ValueError(f"{key}: {text} could mean thousands; write it without the point")
        return section

    @classmethod
    def keys_of(cls, kind: str) -> set[str]:
        """The keys that a section of this kind takes."""
        return set(cls.model_fields)


class SpelledInt(int):
    """A number such as 007, which remembers its spelling in case it was meant as a name."""

    text: str


class SpelledFloat(float):
    """The same for a number such as 1.10."""

    text: str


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


class WithArgs(Section):
    """A plug-in or a policy, and the arguments that its class is built with."""

    plugin: str
    """Its name, as it would stand alone."""
    args: dict[str, Any] = {}
    """Keyword arguments."""


def _no_instance(part: Any) -> Any:
    if not isinstance(part, str | dict | WithArgs | int | float | list):
        raise ValueError("should be a name or a class, or {plugin: the class, args: {...}}")
    return part


def named_part(*builtins: str) -> AfterValidator:
    """Validate a `Part`: a name as for `builtin_or_plugin`, alone or with arguments."""
    check: Callable[..., str] = builtin_or_plugin(*builtins).func

    def validate(part: str | WithArgs) -> str | WithArgs:
        if isinstance(part, str):
            return check(part)
        name = check(part.plugin)
        return part.model_copy(update={"plugin": name}) if part.args else name

    return AfterValidator(validate)


def name_and_args(part: str | WithArgs) -> tuple[str, dict[str, Any]]:
    return (part, {}) if isinstance(part, str) else (part.plugin, part.args)


def default_kind(kind: str) -> BeforeValidator:
    """Let a section that comes in several kinds leave its `kind` out."""

    def fill(data: Any) -> Any:
        if isinstance(data, dict) and data.get("kind") is None:
            return data | {"kind": kind}
        return data

    return BeforeValidator(fill)


def _as_number(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    if not isinstance(value, str):
        return value
    text = spelling.tidy(value)
    if "," in text and spelling.decimal_mark([text]) is None:
        raise ValueError("could be a fraction or thousands; write it as 1.5 or 1500")
    try:
        number = spelling.parse_number(text, spelling.decimal_mark([text]) or ".")
    except ValueError:
        return value
    return int(number) if number == int(number) else float(number)


def _as_name(value: Any) -> Any:
    return value.text if isinstance(value, SpelledInt | SpelledFloat) else value


NOT_BOOL = BeforeValidator(_as_number)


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
Name = Annotated[
    str, Field(min_length=1, max_length=limits.NAME_CHARACTERS), BeforeValidator(_as_name)
]
PathText = Annotated[str, Field(min_length=1, max_length=4096, strict=True)]
Plugin = Annotated[str, builtin_or_plugin()]
Part = Annotated[
    Annotated[str, Tag("name")] | Annotated[WithArgs, Tag("with_args")],
    Discriminator(lambda part: "with_args" if isinstance(part, dict | WithArgs) else "name"),
    BeforeValidator(_no_instance),
]


def to_ns(milliseconds: float) -> int:
    """Simulated time is whole nanoseconds."""
    return round(milliseconds * 1_000_000)
