"""Reads YAML values in the shapes that `keys.py` gives their keys."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import TypeVar

from opwright.diagnostics import MistakeError, Reporter, Text, suggest
from opwright.spec.keys import Choice, Items, Key, Pairs, Section, Shape
from opwright.spec.syntax.signature import parse_names
from opwright.spec.syntax.tokens import IDENTIFIER
from opwright.spec.syntax.yaml_tree import List, Map, Node

# It keeps the commas of a string or of a C++ list.
_WORD = re.compile(r'(?=[^,\s])(?:"[^"]*"|\{[^{}]*\}|[^,\s]|\s+(?=[^,\s]))+')
_BOOLS = {"yes": "true", "on": "true", "no": "false", "off": "false"}

_Kind = TypeVar("_Kind", Section, Pairs, Items)


def as_text(node: Node, key: str, shape: Shape = "text") -> Text:
    if not isinstance(node, Text):
        hint = "write it on one line, in quotes if it starts with `[` or `{` or holds `: `"
        raise MistakeError("wrong-shape", f"`{key}` must be text", node.span, hint)
    if shape == "name" and not IDENTIFIER.fullmatch(node.value):
        hint = "use ASCII letters, digits and underscores, and do not start with a digit"
        raise MistakeError("bad-name", f"`{node.value}` is not a valid name", node.span, hint)
    if shape == "bool":
        shape, word = Choice(("true", "false")), node.value.lower()
        node = Text(_BOOLS.get(word, word if word in shape.options else node.value), node.span)
    if isinstance(shape, Choice) and node.value not in shape.options:
        message = f"`{key}` cannot be {f'`{node.value}`' if node.value else 'empty'}"
        hint = f"write one of: {', '.join(shape.options)}"
        raise MistakeError("unknown-name", message, node.span, hint)
    return node


def as_texts(node: Node, key: str, shape: Shape = "texts") -> list[Text]:
    texts = [as_text(item, key) for item in (node.items if isinstance(node, List) else [node])]
    if shape == "names":
        return [name for text in texts for name in parse_names(text)]
    if shape == "words" and not isinstance(node, List):
        return [texts[0].part(*match.span()) for match in _WORD.finditer(texts[0].value)]
    return texts


def _is_blank(node: Node) -> bool:
    return isinstance(node, Text) and not node.value


class Fields:
    """A mapping of a spec. An unknown key is reported, and a plain misspelling read as was meant.

    `outer` has the keys of the mapping that this is a part of.
    """

    def __init__(
        self,
        node: Node,
        title: str,
        known: Mapping[str, Key],
        reporter: Reporter,
        outer: Collection[str] = (),
    ) -> None:
        self._known, self.reporter, self.span = known, reporter, node.span
        self._sections: dict[str, Fields] = {}
        self.keys: dict[str, Text] = {}
        self.nodes: dict[str, Node] = {}
        if _is_blank(node):
            return
        if not isinstance(node, Map):
            hint = f"write indented `key : value` lines, such as `{next(iter(known), 'x')} : ...`"
            raise MistakeError("wrong-shape", f"{title} must be a mapping", node.span, hint)
        for name, text in node.keys.items():
            meant = name
            if name not in known:
                is_outer = name in outer and "args" in outer
                advice = "indent it as far as `args`" if is_outer else suggest(name, known)
                message = f"`{name}` is not a key of {title}"
                reporter.error("unknown-key", message, text.span, advice)
                unused = [each for each in known if each not in node.keys]
                meant = suggest(name, unused).nearest(0.8) or name
            self.keys[meant], self.nodes[meant] = text, node.values[name]

    def __contains__(self, key: str) -> bool:
        return key in self.nodes

    def _shape(self, key: str, kind: type[_Kind]) -> _Kind:
        shape = self._known[key].shape
        shapes = shape if isinstance(shape, tuple) else [shape]
        return next(each for each in shapes if isinstance(each, kind))

    def text(self, key: str) -> Text | None:
        return as_text(self.nodes[key], key, self._known[key].shape) if key in self else None

    def texts(self, key: str) -> list[Text]:
        return as_texts(self.nodes[key], key, self._known[key].shape) if key in self else []

    def among(self, key: str, known: Collection[str], what: str) -> tuple[str, ...]:
        """Return the names under `key`, and raise at the first that is not `known`."""
        return tuple(check_known(name, known, what) for name in self.texts(key))

    def value(self, key: str) -> str:
        return text.value if (text := self.text(key)) else ""

    def _part(self, key: str, title: str, known: Mapping[str, Key]) -> "Fields":
        node = self.nodes.get(key, Text("", self.span))
        return Fields(node, title or f"`{key}`", known, self.reporter, self._known)

    def section(self, key: str, title: str = "") -> "Fields":
        """Empty if it is not given."""
        if key not in self._sections:
            self._sections[key] = self._part(key, title, self._shape(key, Section).keys)
        return self._sections[key]

    def pairs(self, key: str, names: Iterable[str] | None = None, title: str = "") -> "Fields":
        """A mapping whose keys are among `names`, or by default any."""
        if names is None:
            names = node.keys if isinstance(node := self.nodes.get(key), Map) else ()
        return self._part(key, title, dict.fromkeys(names, Key(self._shape(key, Pairs).value, "")))

    def items(self, key: str, title: str) -> Iterator["Fields"]:
        """The mappings in a list, which may be left empty. One of another shape is reported."""
        node, shape = self.nodes[key], self._shape(key, Items).item
        assert isinstance(shape, Section)
        if not (isinstance(node, List) or _is_blank(node)):
            hint = "start each item with `- `"
            raise MistakeError("wrong-shape", f"`{key}` must be a list", node.span, hint)
        for item in node.items if isinstance(node, List) else ():
            with self.reporter.attempt():
                yield Fields(item, title, shape.keys, self.reporter)

    def is_whole(self) -> bool:
        """Whether each key is spelt as a known one."""
        return all(key in self._known and key == text.value for key, text in self.keys.items())


def unknown_name(code: str, message: str, name: Text, known: Collection[str]) -> MistakeError:
    """If `known` maps names to declarations, it points at the nearest one."""
    hint = suggest(name.value, known)
    nearest = known.get(hint.nearest() or "") if isinstance(known, Mapping) else None
    span = getattr(nearest, "span", None)
    related = span and (span, "similar name declared here")
    return MistakeError(code, message, name.span, hint, related)


def check_known(name: Text, known: Collection[str], what: str) -> str:
    if name.value not in known:
        raise unknown_name("unknown-name", f"`{name.value}` is not {what}", name, known)
    return name.value


def known_names(
    names: Iterable[Text], known: Collection[str], what: str, reporter: Reporter
) -> frozenset[str]:
    """Reports each of the others, and goes on with the name that was probably meant."""
    found = set()
    for name in names:
        with reporter.attempt():
            check_known(name, known, what)
        if meant := name.value if name.value in known else suggest(name.value, known).nearest():
            found.add(meant)
    return frozenset(found)
