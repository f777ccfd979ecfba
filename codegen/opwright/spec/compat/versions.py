"""Reads an entry of `op_version.yaml`: how an op's attributes have changed."""

from dataclasses import dataclass

from opwright.diagnostics import MistakeError, Reporter, Text
from opwright.spec.keys import ACTIONS, VERSION
from opwright.spec.syntax.fields import Fields, as_text
from opwright.spec.syntax.yaml_tree import Node


@dataclass(frozen=True, slots=True)
class VersionEntry:
    #: Its name today, or its legacy type.
    op: Text
    #: By legacy name, what a program means that is older than an attribute.
    defaults: dict[str, Node]
    #: Each attribute that has such a default, as written.
    names: list[Text]


def _required(entry: Fields, key: str) -> str:
    if key not in entry:
        raise MistakeError("missing-key", f"this has no `{key}`", entry.span, "add that key")
    return key


def _apply(action: Fields, entry: VersionEntry) -> None:
    kinds = [key for key in action.keys if key in ACTIONS]
    if len(kinds) != 1:
        if action.is_whole():
            hint = f"give it one of: {', '.join(ACTIONS)}"
            action.reporter.error("missing-key", "an action does one thing", action.span, hint)
        return
    name = as_text(action.nodes[kinds[0]], kinds[0])
    if kinds[0] == "delete_attr":
        entry.defaults.pop(name.value, None)
    elif kinds[0] in ("add_attr", "modify_attr") and "default" in action:
        # A program that lacks the attribute is older than its later changes too.
        entry.defaults.setdefault(name.value, action.nodes["default"])
        entry.names.append(name)


def read_version_entry(node: Node, reporter: Reporter) -> VersionEntry:
    entry = Fields(node, "an entry of `op_version.yaml`", VERSION, reporter)
    found = VersionEntry(as_text(entry.nodes[_required(entry, "op")], "op"), {}, [])
    for checkpoint in entry.items(_required(entry, "version"), "a checkpoint"):
        with reporter.attempt():
            for action in checkpoint.items(_required(checkpoint, "action"), "an action"):
                _apply(action, found)
    return found
