"""Checks the shape of YAML values: which keys a mapping has, and what each one holds."""

from collections.abc import Collection

from opwright.diagnostics import MistakeError, Reporter, Text, suggest
from opwright.spec.signature import parse_names
from opwright.spec.tokens import IDENTIFIER
from opwright.spec.yaml_tree import List, Map, Node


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


def as_identifier(node: Node, key: str) -> Text:
    text = as_text(node, key)
    if not IDENTIFIER.fullmatch(text.value):
        hint = "use ASCII letters, digits and underscores, and do not start with a digit"
        raise MistakeError("bad-name", f"`{text.value}` is not a valid name", text.span, hint)
    return text


def as_choice(node: Node, key: str, known: Collection[str]) -> str:
    text = as_text(node, key)
    if text.value not in known:
        message, hint = f"`{key}` cannot be `{text.value}`", f"write one of: {', '.join(known)}"
        raise MistakeError("unknown-name", message, text.span, hint)
    return text.value


def as_map(node: Node, key: str, known: Collection[str], reporter: Reporter) -> Map:
    """`node`, with its unknown keys reported."""
    if not isinstance(node, Map):
        hint = f"write indented `key : value` lines, with keys such as `{next(iter(known))}`"
        raise MistakeError("wrong-shape", f"{key} must be a mapping", node.span, hint)
    for name, written in node.keys.items():
        if name not in known:
            message = f"`{name}` is not a key of {key}"
            reporter.error("unknown-key", message, written.span, suggest(name, known))
    return node


def check_known(name: Text, known: Collection[str], what: str) -> str:
    if name.value not in known:
        message = f"`{name.value}` is not {what}"
        raise MistakeError("unknown-name", message, name.span, suggest(name.value, known))
    return name.value
