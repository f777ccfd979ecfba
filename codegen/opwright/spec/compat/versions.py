"""Reads an entry of `op_version.yaml`: how an op's attributes have changed."""

import re
from dataclasses import dataclass, field

from opwright.diagnostics import MistakeError, Reporter, Text
from opwright.spec.keys import ACTION, ACTIONS, CHECKPOINT, VERSION
from opwright.spec.model import Type, Value
from opwright.spec.syntax.defaults import parse_default
from opwright.spec.syntax.fields import as_items, as_map, as_text
from opwright.spec.syntax.yaml_tree import List, Map, Node

# C++ spellings of a string, and of a list.
_STRING = re.compile(r"std::string\((.*)\)", re.DOTALL)
_VECTOR = re.compile(r"std::vector<[\w:]+>(?:\(\)|(\{.*\}))", re.DOTALL)


@dataclass(frozen=True, slots=True)
class VersionEntry:
    #: Its name today, or its legacy type.
    op: Text
    #: By legacy name, what a program means that is older than an attribute.
    defaults: dict[str, Node]
    #: Each attribute that has such a default, as written.
    names: list[Text] = field(default_factory=list)


def _required(entry: Map, key: str) -> Node:
    if key not in entry.values:
        raise MistakeError("missing-key", f"this has no `{key}`", entry.span, "add that key")
    return entry.values[key]


def _apply(node: Node, entry: VersionEntry, reporter: Reporter) -> None:
    errors_before = reporter.error_count
    action = as_map(node, "an action", ACTION, reporter)
    kinds = [key for key in action.values if key in ACTIONS]
    if len(kinds) != 1:
        if reporter.error_count == errors_before:
            hint = f"give it one of: {', '.join(ACTIONS)}"
            reporter.error("missing-key", "an action does one thing", action.span, hint)
        return
    name = as_text(action.values[kinds[0]], kinds[0])
    if kinds[0] == "delete_attr":
        entry.defaults.pop(name.value, None)
    elif kinds[0] in ("add_attr", "modify_attr") and "default" in action.values:
        # A program that lacks the attribute is older than its later changes too.
        entry.defaults.setdefault(name.value, action.values["default"])
        entry.names.append(name)


def read_version_entry(node: Node, reporter: Reporter) -> VersionEntry:
    entry = as_map(node, "an entry of `op_version.yaml`", VERSION, reporter)
    found = VersionEntry(as_text(_required(entry, "op"), "op"), {})
    for item in as_items(_required(entry, "version"), "`version`"):
        with reporter.attempt():
            checkpoint = as_map(item, "a checkpoint", CHECKPOINT, reporter)
            for action in as_items(_required(checkpoint, "action"), "`action`"):
                _apply(action, found, reporter)
    return found


def read_value(node: Node, type_: Type) -> Value:
    """A value for an attribute: in C++, or as YAML would write it."""
    if isinstance(node, List):
        item = Type("int64_t" if type_.base == "IntArray" else type_.base)
        if type_.is_list or type_.base == "IntArray":
            return tuple(read_value(each, item) for each in node.items)
    if not isinstance(node, Text):
        raise MistakeError("bad-default", f"this is not a `{type_}`", node.span, "write a literal")
    text = node
    if match := _STRING.fullmatch(text.value) or _VECTOR.fullmatch(text.value):
        text = Text(match[1] or "{}", text.span)
    if str(type_) == "str" and not text.value.startswith('"'):
        return text.value
    return parse_default(text, type_)
