"""The JSON Schema and the table of keys, both generated from the models."""

import json
from typing import Any

from testbed.scenario.schema import Scenario

_BOUNDS = {"minimum": ">=", "exclusiveMinimum": ">", "maximum": "<=", "exclusiveMaximum": "<"}
# Written out once, under these titles, and not again for each section that inherits their keys.
_SHARED = ("Variant", "Trace", "Stream", "ExplicitRequest")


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
    """A table for each section, in the order in which a reader meets them."""
    schema = json_schema()
    sections = {"Scenario": schema} | schema["$defs"]
    shared = set.intersection(*(set(sections[name]["properties"]) for name in _SHARED))
    sections["RequestOptions"] = {
        "description": "Explicit requests, streams, traces and the entries of a `mix` take these.",
        "properties": {k: v for k, v in sections[_SHARED[0]]["properties"].items() if k in shared},
    }
    lines = [
        "# Scenario reference",
        "",
        "Every key of a [scenario](scenarios.md). `testbed schema --markdown` generates this page.",
    ]
    queue = ["Scenario"]
    for name in queue:
        section = sections[name]
        linked: list[str] = []
        lines += ["", f"## {name}", "", " ".join(section.get("description", "").split())]
        if name in _SHARED:
            lines[-1] += f" It also takes the keys of {_link('RequestOptions', linked)}."
        lines += ["", "| Key | Type | Default | Meaning |", "|---|---|---|---|"]
        for key, field in section["properties"].items():
            if name not in _SHARED or key not in shared:
                default = "required" if key in section.get("required", ()) else _default(field)
                inner = sections.get(field.get("$ref", "").rpartition("/")[2], {})
                about = field.get("description") or inner.get("description") or "Selects this kind."
                meaning = " ".join(about.split()).replace("|", "\\|")
                lines.append(f"| `{key}` | {_type(field, linked)} | {default} | {meaning} |")
        queue += [each for each in dict.fromkeys(linked) if each not in queue]
    return "\n".join(lines) + "\n"


def _link(name: str, linked: list[str]) -> str:
    linked.append(name)
    return f"[{name}](#{name.lower()})"


def _default(field: dict[str, Any]) -> str:
    value = field.get("default")
    if value in (None, [], {}):
        return ""
    return f"`{value if isinstance(value, str) else json.dumps(value)}`"


def _type(field: dict[str, Any], linked: list[str]) -> str:
    if "$ref" in field:
        return _link(field["$ref"].rpartition("/")[2], linked)
    if "anyOf" in field:
        return " or ".join(_type(x, linked) for x in field["anyOf"] if x.get("type") != "null")
    if "enum" in field or "const" in field:
        return ", ".join(f"`{value}`" for value in field.get("enum") or [field["const"]])
    kind = field.get("type", "any")
    if kind == "array":
        return f"list of {_type(field.get('items', {}), linked)}"
    if kind in ("integer", "number"):
        bounds = [
            f"{sign} {field[key]:.8g}"
            for key, sign in _BOUNDS.items()
            if abs(field.get(key, 1e99)) < 2**31
        ]
        return f"{kind} {', '.join(bounds)}".strip()
    return {"object": "mapping", "boolean": "boolean", "any": "any"}.get(str(kind), "text")
