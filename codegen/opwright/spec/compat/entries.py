"""Reads an entry of `op_compat.yaml`: the names that old programs have for an op."""

import re
from dataclasses import dataclass, field

from opwright.base.types import FAMILIES
from opwright.diagnostics import MistakeError, Reporter, Text, suggest
from opwright.spec.keys import CARRIERS, COMPAT, ROLES
from opwright.spec.syntax.fields import Fields, as_text
from opwright.spec.syntax.tokens import IDENTIFIER
from opwright.spec.syntax.yaml_tree import Map, Node

_HOOKS = ("signature", "adapt")
_NAME_LISTS = ("complex_promote", "drop_empty_grad", "manual_signature")
_RENAMED = re.compile(rf"({IDENTIFIER.pattern})\s*(?:\(\s*(\S(?:.*\S)?)\s*\))?", re.DOTALL)
_EXTRA = re.compile(r"(\w+)(?:\(\w+\))?(?:\[\])?\s+([^\s=]+)\s*(?:=\s*(.*))?", re.DOTALL)


@dataclass(frozen=True, slots=True)
class Renamed:
    name: Text
    legacy: Text


@dataclass(frozen=True, slots=True)
class Carrier:
    """The inputs that can stand for an attribute. `key` is "scalar" or "int_array"."""

    key: str
    attribute: Text
    tensor: str | None
    tensors: str | None


@dataclass(frozen=True, slots=True)
class Hook:
    """`op` is None for the forward op."""

    key: str
    op: Text | None
    function: Text


@dataclass(slots=True)
class CompatEntry:
    op: Renamed
    backward: list[Renamed] = field(default_factory=list)
    renamed: dict[str, list[Renamed]] = field(default_factory=dict)
    carriers: list[Carrier] = field(default_factory=list)
    #: By role, the names that are ignored, each with its default as written.
    extra: dict[str, dict[str, Text | None]] = field(default_factory=dict)
    constants: list[tuple[Text, Node]] = field(default_factory=list)
    hooks: list[Hook] = field(default_factory=list)


def _renamed(text: Text) -> Renamed:
    if not (match := _RENAMED.fullmatch(text.value)):
        hint = "write `name`, or `name (legacy_name)`"
        raise MistakeError("bad-name", f"`{text.value}` does not name an op", text.span, hint)
    name = text.part(*match.span(1))
    own = Text(name.value.removesuffix("_"), name.span)
    return Renamed(name, text.part(*match.span(2)) if match[2] else own)


def _legacy_name(node: Node, key: str) -> Text:
    text = as_text(node, key)
    if not text.value:
        raise MistakeError("bad-name", f"`{key}` has no legacy name", text.span, "write one")
    return text


def _pairs(entry: Fields, key: str) -> list[tuple[Text, Node]]:
    pairs = entry.pairs(key)
    return list(zip(pairs.keys.values(), pairs.nodes.values(), strict=True))


def _carrier(key: str, name: Text, given: Fields) -> Carrier:
    given.text("support_tensor")
    given.text("data_type")
    tensor, tensors = (
        _legacy_name(given.nodes[each], each).value if each in given else None
        for each in ("tensor_name", "tensors_name")
    )
    return Carrier(key, name, tensor, tensors)


def _read_extra(given: Fields, found: CompatEntry) -> None:
    for role in ("inputs", "outputs"):
        found.extra[role] = dict.fromkeys(word.value for word in given.texts(role))
    attrs = found.extra["attrs"] = {}
    for text in given.texts("attrs"):
        if not (match := _EXTRA.fullmatch(text.value)):
            message, hint = "this does not declare an attribute", "write `bool name = false`"
            raise MistakeError("signature-syntax", message, text.span, hint)
        if (base := text.part(*match.span(1))).value not in FAMILIES:
            message, nearest = f"`{base.value}` is not a type", suggest(base.value, FAMILIES)
            given.reporter.error("unknown-type", message, base.span, nearest)
        attrs[match[2]] = text.part(*match.span(3)) if match[3] else None


def _read(entry: Fields, key: str, found: CompatEntry) -> None:
    if key == "backward":
        found.backward = list(map(_renamed, entry.texts(key)))
    elif key in ROLES:
        found.renamed[key] = [Renamed(n, _legacy_name(v, n.value)) for n, v in _pairs(entry, key)]
    elif key in CARRIERS:
        pairs, title = entry.pairs(key), f"an item of `{key}`"
        found.carriers += (_carrier(key, v, pairs.section(k, title)) for k, v in pairs.keys.items())
    elif key == "extra":
        _read_extra(entry.section(key), found)
    elif key == "constants":
        found.constants = _pairs(entry, key)
    elif key in _HOOKS and isinstance(entry.nodes[key], Map):
        found.hooks += (Hook(key, op, as_text(each, key)) for op, each in _pairs(entry, key))
    elif key in _HOOKS:
        found.hooks.append(Hook(key, None, as_text(entry.nodes[key], key)))
    elif key in _NAME_LISTS:  # these and the next matter only to Paddle, and are only checked
        entry.texts(key)
    elif key == "get_expected_kernel_type":
        for _, each in _pairs(entry, key):
            as_text(each, key)


def read_compat_entry(node: Node, reporter: Reporter) -> CompatEntry:
    entry = Fields(node, "an entry of `op_compat.yaml`", COMPAT, reporter)
    if (name := entry.text("op")) is None:
        hint = "start it with `- op : name (legacy_name)`"
        raise MistakeError("missing-key", "this entry has no `op`", entry.span, hint)
    found = CompatEntry(_renamed(name))
    for key in entry.keys:
        with reporter.attempt():
            _read(entry, key, found)
    return found
