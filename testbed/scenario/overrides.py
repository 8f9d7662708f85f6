"""Changes to a scenario's data by dotted key, as `--set` and `--vary` give them."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from testbed.core.errors import InputError
from testbed.scenario.fields import Place
from testbed.scenario.problems import sections_at
from testbed.scenario.yaml_io import parse_yaml

Overrides = Mapping[str, Any] | Iterable[str]

_ALTERNATIVES = {
    "num_blocks": "memory_gib",
    "memory_gib": "num_blocks",
    "prompt": "prompt_len",
    "prompt_len": "prompt",
}


def split_assignment(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not equals or not key.strip():
        raise InputError(f"{text!r} should have the form key=value, such as pool.block_size=32")
    return key.strip(), value


def as_pairs(overrides: Overrides | None) -> list[tuple[str, Any]]:
    """Keys and values, from a mapping or from `key=value` strings with values in YAML."""
    if isinstance(overrides, Mapping):
        return [(str(key), value) for key, value in overrides.items()]
    texts = [overrides] if isinstance(overrides, str) else overrides or ()
    return [(key, parse_yaml(text, key).data) for key, text in map(split_assignment, texts)]


def override(data: dict[str, Any], key: str, value: Any) -> Place:
    """Set one key in place, and return where that was. A mapping is merged into what is there."""
    *parents, last = re.sub(r"\[(-?\d+)\]", r".\1", key).split(".")
    node: Any = data
    place: Place = ()
    for part in parents:
        step = _step(node, part, key)
        place = (*place, step)
        if isinstance(node, dict) and not isinstance(node.get(step), dict | list):
            old = node.get(step)
            node[step] = {"path": old} if step == "trace" and old is not None else {}
        node = node[step]
    step = _step(node, last, key)
    _assign(node, place, step, value)
    return (*place, step)


def _step(node: Any, part: str, key: str) -> str | int:
    if not isinstance(node, list):
        return part
    if not re.fullmatch(r"-?[0-9]{1,9}", part) or not -len(node) <= int(part) < len(node):
        raise InputError(f"{key}: {part!r} should be an index into a list of {len(node)}, from 0")
    return int(part) % len(node)


def _assign(node: Any, place: Place, step: str | int, value: Any) -> None:
    old = node.get(step) if isinstance(node, dict) else node[step]
    if isinstance(value, dict) and isinstance(old, dict):
        if (*place, step) == ("workload",):  # only the sources that are named stay
            node[step] = old = {source: old[source] for source in old if source in value}
        for inner, item in sorted(value.items(), key=lambda entry: entry[0] != "kind"):
            _assign(old, (*place, step), inner, item)
        return
    if step == "kind" and old != value:
        _drop_keys_of_other_kinds(node, place, value)
    if step in _ALTERNATIVES and value is not None:
        node.pop(_ALTERNATIVES[str(step)], None)
    node[step] = value


def _drop_keys_of_other_kinds(node: dict[str, Any], place: Place, kind: Any) -> None:
    known = {key for section in sections_at(place) for key in section.model_fields}
    kept = {key for section in sections_at(place, str(kind)) for key in section.keys_of(str(kind))}
    for key in known - kept:
        node.pop(key, None)
