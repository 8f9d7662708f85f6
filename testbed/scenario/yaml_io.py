"""YAML into plain data with the line of every key, within limits, and back."""

import io
import re
import warnings
from contextlib import suppress
from typing import Any, NamedTuple, NoReturn

from ruamel.yaml import YAML
from ruamel.yaml.composer import MaxDepthExceededError
from ruamel.yaml.error import YAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode

from testbed.core.errors import InputError
from testbed.scenario import limits
from testbed.scenario.fields import Place, SpelledFloat, SpelledInt

_TOO_DEEP = f"nested deeper than the limit of {limits.SCENARIO_DEPTH}"
_TAG = "tag:yaml.org,2002:"
_TEXT_TAGS = {"str", "timestamp", "value", "merge"}


class Document(NamedTuple):
    data: Any
    lines: dict[Place, int]
    anchor_holders: set[str]  # top-level keys whose values are, or only hold, anchors


def parse_yaml(text: str, source: str) -> Document:
    # Text that was copied from a web page is indented with no-break spaces.
    text = re.sub(r"(?m)^[ \xa0]+|(?<=[:,-])\xa0", lambda run: " " * len(run[0]), text)
    yaml = YAML(typ="safe", pure=True)
    yaml.max_depth = limits.SCENARIO_DEPTH + 1  # aliases can go deeper, which `measure` finds
    try:
        with warnings.catch_warnings(action="ignore"):
            root = yaml.compose(text)
    except (YAMLError, ValueError, AssertionError, OverflowError) as error:
        raise InputError(_syntax_message(error, text, source)) from None
    if root is None:
        return Document(None, {}, set())
    reader = _Reader(yaml, source)
    reader.measure(root, 0)
    entries = root.value if isinstance(root, MappingNode) else []
    holders = {str(key.value) for key, value in entries if _holds_anchors(value)}
    reader.lines[()] = root.start_mark.line + 1
    return Document(reader.convert(root, ()), reader.lines, holders)


def dump_yaml(data: Any, one_line: bool = False) -> str:
    yaml = YAML(typ="safe", pure=True)
    yaml.default_flow_style = one_line or None
    yaml.width = 2**30  # folding a long line can change the spaces in it
    yaml.allow_unicode = False
    yaml.indent(mapping=2, sequence=4, offset=2)
    yaml.representer.sort_base_mapping_type_on_output = False
    text = io.StringIO()
    yaml.dump(data, text)
    return text.getvalue()


def _holds_anchors(node: Node) -> bool:
    if isinstance(node, ScalarNode) or node.anchor:
        return bool(node.anchor)
    children = [entry[1] for entry in node.value] if isinstance(node, MappingNode) else node.value
    return bool(children) and all(child.anchor for child in children)


def _syntax_message(error: Exception, text: str, source: str) -> str:
    mark = getattr(error, "problem_mark", None)
    line = mark.line if mark else text.count("\n", 0, getattr(error, "position", 0))
    cause = getattr(error, "problem", None) or str(error).partition("\n")[0]
    if context := getattr(error, "context", None):
        opened = getattr(error, "context_mark", None)
        cause += f" ({context}{f' from line {opened.line + 1}' if opened else ''})"
    if "'\\t'" in cause:
        cause = "a tab; YAML is indented with spaces"
    if isinstance(error, MaxDepthExceededError):
        return f"{source}:{line + 1}: {_TOO_DEEP}"
    return f"{source}:{line + 1}: not valid YAML: {cause}"


class _Reader:
    def __init__(self, yaml: YAML, source: str) -> None:
        self.yaml, self.source = yaml, source
        self.lines: dict[Place, int] = {}
        self.measured: dict[int, tuple[int, int]] = {}

    def fail(self, node: Node, problem: str) -> NoReturn:
        raise InputError(f"{self.source}:{node.start_mark.line + 1}: {problem}")

    def measure(self, node: Node, depth: int) -> tuple[int, int]:
        """A node's size and height with aliases expanded, found without expanding them."""
        if isinstance(node, ScalarNode):
            return 1, 0
        size, height = self.measured.get(id(node), (0, 0))
        if depth + height >= limits.SCENARIO_DEPTH:
            self.fail(node, _TOO_DEEP)
        if not size:
            pairs = isinstance(node, MappingNode)
            children = [part for entry in node.value for part in entry] if pairs else node.value
            parts = [self.measure(child, depth + 1) for child in children]
            size = 1 + sum(part[0] for part in parts)
            height = 1 + max((part[1] for part in parts), default=0)
            if size > limits.SCENARIO_VALUES:
                self.fail(
                    node, f"aliases expand past the limit of {limits.SCENARIO_VALUES:,} values"
                )
            self.measured[id(node)] = size, height
        return size, height

    def convert(self, node: Node, place: Place) -> Any:
        tag = str(node.tag).removeprefix(_TAG)
        if isinstance(node, ScalarNode):
            return self.scalar(node, tag)
        if tag not in ("seq", "map"):
            self.fail(node, f"the tag {tag} is not supported")
        if isinstance(node, MappingNode):
            return self.mapping(node, place)
        for index, item in enumerate(node.value):
            self.lines[*place, index] = item.start_mark.line + 1
        return [self.convert(item, (*place, index)) for index, item in enumerate(node.value)]

    def scalar(self, node: ScalarNode, tag: str) -> Any:
        if tag in _TEXT_TAGS:
            return node.value
        if tag not in ("int", "float", "bool", "null"):
            self.fail(node, f"the tag {tag} is not supported")
        with suppress(ValueError, LookupError, YAMLError), warnings.catch_warnings(action="ignore"):
            value = getattr(self.yaml.constructor, f"construct_yaml_{tag}")(node)
            if tag in ("int", "float") and str(value) != node.value:
                value = SpelledInt(value) if tag == "int" else SpelledFloat(value)
                value.text = node.value
            return value
        return node.value

    def mapping(self, node: MappingNode, place: Place) -> dict[Any, Any]:
        inherited: dict[Any, Any] = {}
        own: dict[Any, Any] = {}
        for key_node, value in node.value:
            if not isinstance(key_node, ScalarNode):
                self.fail(key_node, "a key should be a name")
            if str(key_node.tag) == f"{_TAG}merge":
                for base in value.value if isinstance(value, SequenceNode) else [value]:
                    if not isinstance(base, MappingNode):
                        self.fail(key_node, "only mappings can be merged with <<")
                    lines = {key: self.lines[*place, key] for key in own}
                    inherited = self.mapping(base, place) | inherited
                    self.lines |= {(*place, key): line for key, line in lines.items()}
                continue
            key = key_node.value
            if key in own:
                first = self.lines[*place, key]
                self.fail(key_node, f"the key {key!r} is repeated; it is also on line {first}")
            self.lines[*place, key] = key_node.start_mark.line + 1
            own[key] = self.convert(value, (*place, key))
        return inherited | own
