"""Reads YAML into a tree that keeps positions, and leaves every scalar as text."""

import json
import re
import unicodedata
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from opwright.diagnostics import Diagnostic, MistakeError, Span, SpecFile, Text

MAX_FILE_BYTES = 16 << 20
MAX_DEPTH = 32
MAX_ALIASED_NODES = 1_000_000

_ODD_INDENT = re.compile(r"^ *(?:- *)?([\xa0\u2000-\u200b\u202f\u3000])\s*\w+\s*:", re.MULTILINE)
_CONFLICT = re.compile("^<{7} ", re.MULTILINE)
_NULLS = ("~", "null")
_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


@dataclass(frozen=True, slots=True)
class List:
    items: tuple["Node", ...]
    span: Span


@dataclass(frozen=True, slots=True)
class Map:
    values: dict[str, "Node"]
    keys: dict[str, Text]
    span: Span
    #: The keys that it gives a second time. `values` has their first values.
    repeated: list[Text]


Node = Text | List | Map


def repeats_a_key(node: Node) -> bool:
    if isinstance(node, Map):
        return bool(node.repeated) or any(map(repeats_a_key, node.values.values()))
    return isinstance(node, List) and any(map(repeats_a_key, node.items))


def read_source(path: Path, shown: str, label: str) -> SpecFile:
    def unreadable(reason: str, hint: str, before: str = "") -> MistakeError:
        span = Span(SpecFile(shown, label, before), len(before), len(before))
        return MistakeError("unreadable-file", f"cannot read this file: {reason}", span, hint)

    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise unreadable(error.strerror or str(error), "check its permissions") from None
    if len(data) > MAX_FILE_BYTES:
        raise unreadable(f"it is larger than {MAX_FILE_BYTES >> 20} MB", "split it")
    encoding = json.detect_encoding(data)  # by a byte order mark, or by zeros as YAML also does
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        before = error.object[: error.start].decode(encoding, errors="replace")
        reason = f"it is not {encoding.removesuffix('-sig').upper()}"
        raise unreadable(reason, "save it as UTF-8", before) from None
    return spec_file(shown, label, text)


def spec_file(shown: str, label: str, text: str) -> SpecFile:
    text = text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    return SpecFile(shown, label, text.replace("\n\ufeff", "\n"))  # files that were joined


def _written(text: Text) -> str:
    return text.span.source.text[text.span.start : text.span.end]


def _check_commas(children: list[Node]) -> None:
    for text in children[:-1]:
        if not isinstance(text, Text) or _written(text).startswith(("'", '"')):
            continue
        if text.value.count("(") > text.value.count(")"):
            message = "inside `{ }` or `[ ]`, YAML ends this text at the comma"
            raise MistakeError("yaml-syntax", message, text.span, "put quotes around all of it")


class _Composer:
    def __init__(self, source: SpecFile, report: Callable[[Diagnostic], None]) -> None:
        self._source = source
        self._report = report
        self._events: Iterator[Any] = yaml.parse(source.text, Loader=_LOADER)
        self._anchors: dict[str, tuple[Node, int]] = {}
        self._nodes = 0
        self._aliased_nodes = 0

    def offset(self, mark: Any) -> int:
        starts = self._source.line_starts
        offset: int = starts[min(mark.line, len(starts) - 1)] + mark.column
        return min(offset, len(self._source.text))

    def _span(self, first: Any, last: Any) -> Span:
        return Span(self._source, self.offset(first.start_mark), self.offset(last.end_mark))

    def documents(self) -> list[Node]:
        return [
            self._node(next(self._events), 0)
            for event in self._events
            if isinstance(event, yaml.DocumentStartEvent)
        ]

    def _node(self, event: Any, depth: int) -> Node:
        span, before = self._span(event, event), self._nodes
        if isinstance(event, yaml.AliasEvent):
            return self._alias(str(event.anchor), span)
        if depth > MAX_DEPTH:
            raise MistakeError("limit", f"nested more than {MAX_DEPTH} deep", span, "flatten it")
        if event.tag is not None:
            hint = "put the text in quotes; in a formula, negate with `not` or `~`"
            raise MistakeError("yaml-syntax", "YAML tags are not used in specs", span, hint)
        self._nodes += 1
        node: Node
        if isinstance(event, yaml.ScalarEvent):
            node = Text("" if not event.style and event.value in _NULLS else event.value, span)
        else:
            children = []
            while not isinstance(child := next(self._events), yaml.CollectionEndEvent):
                children.append(self._node(child, depth + 1))
            span = self._span(event, child)
            is_list = isinstance(event, yaml.SequenceStartEvent)
            if event.flow_style:
                _check_commas(children)
            node = List(tuple(children), span) if is_list else self._map(children, span)
        if event.anchor:
            self._anchors[event.anchor] = (node, self._nodes - before)
        return node

    def _alias(self, anchor: str, span: Span) -> Node:
        if anchor not in self._anchors:
            hint = f"define it earlier with `&{anchor}`"
            raise MistakeError("yaml-syntax", f"`{anchor}` is not an anchor", span, hint)
        node, size = self._anchors[anchor]
        self._nodes += size
        self._aliased_nodes += size
        if self._aliased_nodes > MAX_ALIASED_NODES:
            message = f"aliases expand to more than {MAX_ALIASED_NODES} values"
            raise MistakeError("limit", message, span, "use fewer nested aliases")
        return node

    def _map(self, children: list[Node], span: Span) -> Map:
        result = Map({}, {}, span, [])
        merged: list[Node] = []
        for key, value in zip(children[::2], children[1::2], strict=True):
            if not isinstance(key, Text):
                raise MistakeError("yaml-syntax", "a key must be a word", key.span, "write `key :`")
            if isinstance(value, Text) and _written(value) in _NULLS:
                continue  # `null`, as a program writes an absent key
            if key.value == "<<":
                merged += value.items if isinstance(value, List) else [value]
            elif key.value in result.keys:
                first = (result.keys[key.value].span, "first given here")
                message = f"`{key.value}` is given twice"
                if key.value in ("op", "backward_op"):
                    hint = "start each entry with `- `"
                    raise MistakeError("duplicate-key", message, key.span, hint, first)
                self._report(Diagnostic("duplicate-key", message, key.span, "remove one", first))
                result.repeated.append(key)
            else:
                result.keys[key.value], result.values[key.value] = key, value
        for other in merged:
            if not isinstance(other, Map):
                message = "`<<` merges mappings only"
                raise MistakeError("yaml-syntax", message, other.span, "write `<< : *anchor`")
            result.repeated.extend(other.repeated[:1])
            for name in other.keys:
                result.keys.setdefault(name, other.keys[name])
                result.values.setdefault(name, other.values[name])
        return result


def parse_yaml(source: SpecFile, report: Callable[[Diagnostic], None]) -> list[Node]:
    """Return the documents of a file. `report` gets each key that is given twice."""
    if odd := _ODD_INDENT.search(source.text):
        message = f"this line is indented with {unicodedata.name(odd[1])}"
        span = Span(source, *odd.span(1))
        raise MistakeError("yaml-syntax", message, span, "indent with plain spaces")
    if conflict := _CONFLICT.search(source.text):
        span = Span(source, *conflict.span())
        raise MistakeError("yaml-syntax", "this file has a merge conflict", span, "resolve it")
    composer = _Composer(source, report)
    try:
        return composer.documents()
    except yaml.MarkedYAMLError as error:
        start, reason = composer.offset(error.problem_mark), str(error.problem)
    except yaml.YAMLError:
        match = yaml.reader.Reader.NON_PRINTABLE.search(source.text)
        start, reason = match.start() if match else 0, "it holds a control character"
    span = Span(source, start, start + 1)
    if "nesting depth" in reason:  # libyaml looks ahead, and has a limit of its own
        raise MistakeError("limit", f"nested more than {MAX_DEPTH} deep", span, "flatten it")
    if source.line_text(span.line).lstrip(" ").startswith("\t"):
        hint = "indent with spaces, not tabs"
    elif source.line_text(span.line).startswith("```"):
        hint = "remove this Markdown fence"
    else:
        hint = "check the indentation, and put quotes around text that holds `: ` or ` #`"
    raise MistakeError("yaml-syntax", f"this is not valid YAML: {reason}", span, hint)
