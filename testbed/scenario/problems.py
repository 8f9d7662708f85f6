"""Pydantic's errors in a scenario's terms: the key, the cause and the nearest right name."""

import re
from collections.abc import Iterator
from typing import Any, get_args

from pydantic import ValidationError

from testbed.core.arguments import nearest
from testbed.scenario.fields import Place, Section
from testbed.scenario.schema import Scenario

_MAPPING = "should be a mapping of keys to values"
_PLAIN_WORDS = {
    "model_type": _MAPPING,
    "dict_type": _MAPPING,
    "model_attributes_type": _MAPPING,
    "list_type": "should be a list",
    "int_parsing": "should be a whole number",
    "int_type": "should be a whole number",
    "int_from_float": "should be a whole number",
    "float_parsing": "should be a number",
    "float_type": "should be a number",
    "bool_parsing": "should be true or false",
    "bool_type": "should be true or false",
    "string_type": "should be text",
}


def sections_in(annotation: Any) -> Iterator[type[Section]]:
    if isinstance(annotation, type) and issubclass(annotation, Section):
        yield annotation
    for argument in get_args(annotation):
        yield from sections_in(argument)


def sections_at(place: Place, kind: str | None = None) -> list[type[Section]]:
    """The classes that a mapping at this place may have, or those of one kind."""
    sections: list[type[Section]] = [Scenario]
    for part in place:
        if isinstance(part, str):
            fields = [each.model_fields[part] for each in sections if part in each.model_fields]
            sections = [inner for field in fields for inner in sections_in(field.annotation)]
    return [each for each in sections if _has_kind(each, kind)] or sections


def _has_kind(section: type[Section], kind: str | None) -> bool:
    field = section.model_fields.get("kind")
    return field is not None and kind in get_args(field.annotation)


def explain(error: ValidationError, data: Any) -> list[tuple[Place, str]]:
    """One problem for each place. Unknown keys come first, as they cause most of the rest."""
    problems: dict[Place, str] = {}
    details = error.errors(include_url=False)
    misspelt: set[Place] = set()
    for detail in sorted(details, key=lambda detail: detail["type"] != "extra_forbidden"):
        place, labels = _locate(detail["loc"], data)
        if detail["type"] == "extra_forbidden":
            misspelt.add(place[:-1])
            problems[place] = _unknown_key(place, labels[-1] if labels else None)
        elif detail["type"] == "missing":
            if place not in misspelt:
                problems[*place, detail["loc"][-1]] = "is missing"
        elif detail["type"] == "union_tag_invalid":
            kinds = re.findall(r"'(\w+)'", detail["ctx"]["expected_tags"])
            tag = detail["ctx"]["tag"]
            problems[*place, "kind"] = f"unknown kind {tag!r:.60}{nearest(tag, kinds)}"
        elif not any(other[: len(place)] == place for other in problems):
            problems[place] = _wrong_value(detail)
    return list(problems.items())


def _locate(location: Place, data: Any) -> tuple[Place, list[str]]:
    """Split pydantic's location into keys of the data and its labels for members of unions."""
    place, labels = [], []
    for part in location:
        in_list = isinstance(data, list) and isinstance(part, int)
        if in_list or (isinstance(data, dict) and part in data):
            place.append(part)
            data = data[part]
        else:
            labels.append(str(part))
    return tuple(place), labels


def _unknown_key(place: Place, kind: str | None) -> str:
    key, sections = str(place[-1]), sections_at(place[:-1], kind)
    fields = {name: field for section in sections for name, field in section.model_fields.items()}
    for name, field in fields.items():
        if any(key in inner.model_fields for inner in sections_in(field.annotation)):
            return f"unknown key here; it belongs under `{name}`"
    for other in sections_at(place[:-1]):
        if key in other.model_fields:
            needed = other.model_fields["kind"].default
            return f"unknown key for kind {kind}; it needs `kind: {needed}`"
    if ":" in key:
        return "unknown key; a space should follow the colon"
    if key.isdigit():
        return "unknown key; inside {...} a comma ends a value, so write 0.5 and 1000"
    return f"unknown key{nearest(key, fields)}"


def _wrong_value(detail: Any) -> str:
    value, context = detail["input"], detail.get("ctx", {})
    message = _PLAIN_WORDS.get(detail["type"]) or detail["msg"]
    message = re.sub(r"^(Value error, |Assertion failed, |Input |String |List )", "", message)
    if detail["type"] == "less_than_equal" and context["le"] > 1:
        message = f"should be at most the limit of {context['le']:,.0f}".replace(",", "")
    if isinstance(value, dict | list) or hasattr(value, "columns"):
        return message
    try:
        message += f", not {value!r:.60}"
    except ValueError:  # an integer with too many digits to print
        return message
    if detail["type"] == "literal_error" and isinstance(value, str):
        hint = nearest(value, re.findall(r"'([^']+)'", context["expected"]))
        message += hint if hint.endswith("?") else ""
    return message
