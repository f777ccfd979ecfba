"""Reads an entry of `op_compat.yaml`: the names that old programs have for an op."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from opwright.diagnostics import MistakeError, Reporter, Text, suggest
from opwright.spec.keys import CARRIERS, COMPAT, ROLES
from opwright.spec.syntax.fields import as_bool, as_map, as_names, as_pairs, as_text, as_words
from opwright.spec.syntax.signature import TYPES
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
    #: The keys that matter only to Paddle's own framework.
    kept: dict[str, tuple[str, ...]] = field(default_factory=dict)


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


class _Reader:
    def __init__(self, entry: Map, found: CompatEntry, reporter: Reporter) -> None:
        self._values = entry.values
        self._found = found
        self._reporter = reporter

    def _pairs(self, key: str, example: str = "x") -> Iterator[tuple[Text, Node]]:
        pairs = as_pairs(self._values[key], f"`{key}`", example)
        return zip(pairs.keys.values(), pairs.values.values(), strict=True)

    def _carriers(self, key: str) -> None:
        for name, node in self._pairs(key):
            given = as_map(node, f"an item of `{key}`", CARRIERS[key], self._reporter).values
            if "support_tensor" in given:
                as_bool(given["support_tensor"], "support_tensor")
            if "data_type" in given:
                as_text(given["data_type"], "data_type")
            tensor, tensors = (
                _legacy_name(given[each], each).value if each in given else None
                for each in ("tensor_name", "tensors_name")
            )
            self._found.carriers.append(Carrier(key, name, tensor, tensors))

    def _extra(self, node: Node) -> None:
        given = as_map(node, "`extra`", ROLES, self._reporter).values
        for role in given.keys() & {"inputs", "outputs"}:
            self._found.extra[role] = dict.fromkeys(
                word.value for word in as_words(given[role], role)
            )
        attrs = self._found.extra["attrs"] = {}
        for text in as_words(given["attrs"], "attrs") if "attrs" in given else []:
            if not (match := _EXTRA.fullmatch(text.value)):
                message, hint = "this does not declare an attribute", "write `bool name = false`"
                raise MistakeError("signature-syntax", message, text.span, hint)
            if (base := text.part(*match.span(1))).value not in TYPES:
                message, nearest = f"`{base.value}` is not a type", suggest(base.value, TYPES)
                self._reporter.error("unknown-type", message, base.span, nearest)
            attrs[match[2]] = text.part(*match.span(3)) if match[3] else None

    def read(self, key: str) -> None:
        node, found = self._values[key], self._found
        if key == "backward":
            found.backward = list(map(_renamed, as_words(node, key)))
        elif key in ROLES:
            found.renamed[key] = [Renamed(n, _legacy_name(v, n.value)) for n, v in self._pairs(key)]
        elif key in CARRIERS:
            self._carriers(key)
        elif key == "extra":
            self._extra(node)
        elif key == "constants":
            found.constants = list(self._pairs(key))
        elif key in _HOOKS and isinstance(node, Map):
            found.hooks += (Hook(key, op, as_text(each, key)) for op, each in self._pairs(key))
        elif key in _HOOKS:
            found.hooks.append(Hook(key, None, as_text(node, key)))
        elif key in _NAME_LISTS:
            found.kept[key] = tuple(name.value for name in as_names(node, key))
        elif key == "get_expected_kernel_type":
            found.kept[key] = tuple(as_text(each, key).value for _, each in self._pairs(key, "op"))


def read_compat_entry(node: Node, reporter: Reporter) -> CompatEntry:
    entry = as_map(node, "an entry of `op_compat.yaml`", COMPAT, reporter)
    if "op" not in entry.values:
        hint = "start it with `- op : name (legacy_name)`"
        raise MistakeError("missing-key", "this entry has no `op`", entry.span, hint)
    found = CompatEntry(_renamed(as_text(entry.values["op"], "op")))
    reader = _Reader(entry, found, reporter)
    for key in entry.values:
        with reporter.attempt():
            reader.read(key)
    return found
