"""The JSON Schema and the table of keys, both generated from the models."""

import json
from collections.abc import Iterable, Iterator
from typing import Any

from testbed.scenario.schema import Scenario

_BOUNDS = {"minimum": ">=", "exclusiveMinimum": ">", "maximum": "<=", "exclusiveMaximum": "<"}
# The sections that take the request options, which are written out once
_REQUESTS = ("Variant", "Trace", "Stream", "ExplicitRequest")
_FIRST = ("workload", "scheduler", "pool", "cost", "replicas", "model", "sampling", "engine")
_DEFAULT_KINDS = ("synthetic", "roofline")
_INTRODUCTION = (
    "Every key of a [scenario](scenarios.md), by the path that `--set` takes. `N` is an index into "
    "a list.\n`testbed schema --markdown` generates this page."
)

Row = tuple[str, str, str, str]


def json_schema() -> dict[str, Any]:
    schema = _for_editors(Scenario.model_json_schema())
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        **schema,
        "title": "decode-testbed scenario",
        "patternProperties": {"^x-": {"description": "Ignored: a place for YAML anchors."}},
    }


def _for_editors(node: Any) -> Any:
    """Without generated titles, and with what the validators add: kinds have defaults, and
    names may look like numbers."""
    if isinstance(node, list):
        return [_for_editors(item) for item in node]
    if not isinstance(node, dict):
        return node
    schema = {
        "anyOf" if key == "oneOf" else key: _for_editors(item)
        for key, item in node.items()
        if key != "discriminator" and not (key == "title" and isinstance(item, str))
    }
    if schema.get("type") == "string" and "maxLength" in schema:
        schema["type"] = ["string", "number"]
    if schema.get("$ref", "").endswith("/Trace"):
        return {"anyOf": [schema, {"type": "string"}]}
    return schema


def markdown() -> str:
    """A table for each top-level section, with every key under its dotted path."""
    return "\n".join(_Reference().lines()) + "\n"


class _Reference:
    def __init__(self) -> None:
        self.schema = json_schema()
        self.sections: dict[str, Any] = self.schema["$defs"]
        self.options = set.intersection(*(set(self._keys(name)) for name in _REQUESTS))
        self.paths = {"Sampling": "sampling"}  # where each section's keys are written out

    def _keys(self, name: str) -> dict[str, Any]:
        return self.sections[name]["properties"]

    def lines(self) -> Iterator[str]:
        yield from ["# Scenario reference", "", _INTRODUCTION]
        top = self.schema["properties"]
        plain = {key: field for key, field in top.items() if not _sections_in(field)}
        yield from _table("Top level", self._rows("", plain))
        for key in dict.fromkeys([*_FIRST, *top]):
            if key not in plain:
                yield from _table(f"`{key}`", self._section_rows(key, top[key]))
            if key == "workload":
                options = {k: v for k, v in self._keys(_REQUESTS[0]).items() if k in self.options}
                yield from _table("Request options", self._rows("", options))

    def _rows(self, prefix: str, fields: dict[str, Any]) -> Iterator[Row]:
        for key, field in fields.items():
            yield from self._key_rows(prefix + key, field)

    def _key_rows(self, path: str, field: dict[str, Any], required: bool = False) -> Iterator[Row]:
        inner = _sections_in(field)
        earlier = self.paths.get(inner[0]) if inner else None
        about = field.get("description") or self.sections[inner[0]]["description"]
        if earlier and earlier != path:
            about += f" As a mapping it is like `{earlier}`."
        elif inner and inner[0] in _REQUESTS:
            about += " It also takes the [request options](#request-options)."
        yield f"`{path}`", _type(field), "required" if required else _default(field), about
        if inner and not earlier:
            yield from self._section_rows(path, field)

    def _section_rows(self, path: str, field: dict[str, Any]) -> Iterator[Row]:
        """A key that several kinds of a section have alike gets one row."""
        names = _sections_in(field)
        path += ".N" if field.get("type") == "array" else ""
        self.paths[names[0]] = path
        kinds = {name: self._keys(name)["kind"]["const"] for name in names if len(names) > 1}
        if kinds:
            about = (f"`{kinds[name]}`: {self.sections[name]['description']}" for name in names)
            default = next(kind for kind in kinds.values() if kind in _DEFAULT_KINDS)
            yield f"`{path}.kind`", "text", f"`{default}`", " ".join(about)
        for name in names:
            skipped = self.options if name in _REQUESTS else {"kind"} if kinds else set()
            for key, own in self._keys(name).items():
                alike = [other for other in names if self._keys(other).get(key) == own]
                if key in skipped or name != alike[0]:
                    continue
                if len(alike) < len(names):
                    only = ", ".join(f"`{kinds[other]}`" for other in alike)
                    own = own | {"description": f"({only}) {own['description']}"}
                required = key in self.sections[name].get("required", ())
                yield from self._key_rows(f"{path}.{key}", own, required)


def _table(title: str, rows: Iterable[Row]) -> Iterator[str]:
    yield from ["", f"## {title}", "", "| Key | Type | Default | Meaning |", "|---|---|---|---|"]
    for *cells, about in rows:
        yield "| " + " | ".join([*cells, " ".join(about.split()).replace("|", "\\|")]) + " |"


def _sections_in(field: dict[str, Any]) -> list[str]:
    if "$ref" in field:
        return [field["$ref"].rpartition("/")[2]]
    options = field.get("anyOf") or ([field["items"]] if "items" in field else [])
    return [name for option in options for name in _sections_in(option)]


def _default(field: dict[str, Any]) -> str:
    value = field.get("default")
    if value in (None, [], {}):
        return ""
    return f"`{value if isinstance(value, str) else json.dumps(value)}`"


def _type(field: dict[str, Any]) -> str:
    if "$ref" in field:
        return "mapping"
    if "anyOf" in field:
        return " or ".join(_type(x) for x in field["anyOf"] if x.get("type") != "null")
    if "enum" in field or "const" in field:
        return ", ".join(f"`{value}`" for value in field.get("enum") or [field["const"]])
    kind = field.get("type", "any")
    if kind == "array":
        return f"list of {_type(field.get('items', {}))}"
    if kind in ("integer", "number"):
        bounds = [
            f"{sign} {field[key]:.8g}"
            for key, sign in _BOUNDS.items()
            if abs(field.get(key, 1e99)) < 2**31
        ]
        return f"{kind} {', '.join(bounds)}".strip()
    return {"object": "mapping", "boolean": "boolean", "any": "any"}.get(str(kind), "text")
