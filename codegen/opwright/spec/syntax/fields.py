"""Checks the shape of YAML values: which keys a mapping has, and what each one holds."""

import re
from collections.abc import Collection, Iterable, Mapping

from opwright.diagnostics import MistakeError, Reporter, Text, suggest
from opwright.spec.syntax.signature import parse_names
from opwright.spec.syntax.tokens import IDENTIFIER
from opwright.spec.syntax.yaml_tree import List, Map, Node

# It keeps the commas of a string or of a C++ list.
_WORD = re.compile(r'(?=[^,\s])(?:"[^"]*"|\{[^{}]*\}|[^,\s]|\s+(?=[^,\s]))+')
_BOOLS = {
    **dict.fromkeys(("true", "yes", "on"), "true"),
    **dict.fromkeys(("false", "no", "off"), "false"),
}


def as_text(node: Node, key: str) -> Text:
    if isinstance(node, Text):
        return node
    hint = "write it on one line, in quotes if it starts with `[` or `{` or holds `: `"
    raise MistakeError("wrong-shape", f"`{key}` must be text", node.span, hint)


def as_texts(node: Node, key: str) -> list[Text]:
    """One text, or a list of them."""
    return [as_text(item, key) for item in (node.items if isinstance(node, List) else [node])]


def as_names(node: Node, key: str) -> list[Text]:
    """Names, in a list or separated by commas."""
    return [name for text in as_texts(node, key) for name in parse_names(text)]


def as_words(node: Node, key: str) -> list[Text]:
    """Any texts: the items of a list, or one text that commas separate."""
    texts = as_texts(node, key)
    if isinstance(node, List):
        return texts
    return [texts[0].part(*match.span()) for match in _WORD.finditer(texts[0].value)]


def as_identifier(node: Node, key: str) -> Text:
    text = as_text(node, key)
    if not IDENTIFIER.fullmatch(text.value):
        hint = "use ASCII letters, digits and underscores, and do not start with a digit"
        raise MistakeError("bad-name", f"`{text.value}` is not a valid name", text.span, hint)
    return text


def as_choice(node: Node, key: str, known: Collection[str]) -> str:
    text = as_text(node, key)
    if text.value not in known:
        message, hint = (
            f"`{key}` cannot be {f'`{text.value}`' if text.value else 'empty'}",
            f"write one of: {', '.join(known)}",
        )
        raise MistakeError("unknown-name", message, text.span, hint)
    return text.value


def as_bool(node: Node, key: str) -> bool:
    text = as_text(node, key)
    spelt = _BOOLS.get(text.value.lower(), text.value)
    return as_choice(Text(spelt, text.span), key, ("true", "false")) == "true"


def as_items(node: Node | None, key: str) -> tuple[Node, ...]:
    """The items of a list, which may be left empty."""
    if node is None or _is_blank(node):
        return ()
    if not isinstance(node, List):
        hint = "start each item with `- `"
        raise MistakeError("wrong-shape", f"{key} must be a list", node.span, hint)
    return node.items


def _is_blank(node: Node) -> bool:
    return isinstance(node, Text) and not node.value


def as_pairs(node: Node, key: str, example: str) -> Map:
    """A mapping with any keys, which may be left empty."""
    if _is_blank(node):
        return Map({}, {}, node.span)
    if not isinstance(node, Map):
        hint = f"write indented `key : value` lines, such as `{example} : ...`"
        raise MistakeError("wrong-shape", f"{key} must be a mapping", node.span, hint)
    return node


def as_map(
    node: Node, key: str, known: Collection[str], reporter: Reporter, outer: Collection[str] = ()
) -> Map:
    """Reports unknown keys. One that is plainly a misspelling is then read as what was meant.

    `outer` has the keys of the entry that this is a section of.
    """
    written = as_pairs(node, key, next(iter(known)))
    found = Map({}, {}, written.span)
    for name, text in written.keys.items():
        meant = [name]
        if name not in known:
            message = f"`{name}` is not a key of {key}"
            hint = "indent it as far as `args`" if name in outer else suggest(name, known)
            reporter.error("unknown-key", message, text.span, hint)
            unused = [each for each in known if each not in written.keys]
            meant = [closest] if (closest := suggest(name, unused).nearest(0.8)) else meant
        found.keys[meant[0]], found.values[meant[0]] = text, written.values[name]
    return found


def unknown_name(code: str, message: str, name: Text, known: Collection[str]) -> MistakeError:
    """If `known` maps names to declarations, it points at the nearest one."""
    hint = suggest(name.value, known)
    nearest = known.get(hint.closest or "") if isinstance(known, Mapping) else None
    span = getattr(nearest, "span", None)
    return MistakeError(
        code, message, name.span, hint, span and (span, "similar name declared here")
    )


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
        if meant := name.value if name.value in known else suggest(name.value, known).closest:
            found.add(meant)
    return frozenset(found)
