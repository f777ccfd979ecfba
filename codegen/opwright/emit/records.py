"""Spells the dataclasses of a generated package's tables as the Python that builds them."""

from dataclasses import MISSING, fields, is_dataclass
from typing import Any

from opwright.emit.text import python_literal
from opwright.spec.model import Symbol

_WIDTH = 90


def _parts(value: Any) -> tuple[str, list[tuple[str, Any]], str]:
    """Return the opening, each item with its keyword or key, and the closing."""
    if isinstance(value, tuple):
        return "(", [("", item) for item in value], ")"
    if isinstance(value, dict):
        return "{", [(f"{python_literal(key)}: ", item) for key, item in value.items()], "}"
    given = []
    for index, field in enumerate(fields(value)):
        default = field.default if field.default_factory is MISSING else field.default_factory()
        is_positional = index == 0 and default is MISSING and not field.kw_only
        if field.init and (item := getattr(value, field.name)) != default:
            given.append(("" if is_positional else f"{field.name}=", item))
    return f"{type(value).__name__}(", given, ")"


def spell(value: Any, indent: str | None = None) -> str:
    """With an `indent`, a long value gets a line for each item, unless it is a tuple of names."""
    if isinstance(value, Symbol) or not (is_dataclass(value) or isinstance(value, tuple | dict)):
        return python_literal(value)
    opening, items, closing = _parts(value)
    text = ", ".join(prefix + spell(item) for prefix, item in items)
    text = opening + text + ("," if opening == "(" and len(items) == 1 else "") + closing
    are_names = opening == "(" and all(isinstance(x, str) and x.isidentifier() for _, x in items)
    if indent is None or are_names or len(indent + text) <= _WIDTH:
        return text
    inner = indent + "    "
    lines = (f"{inner}{prefix}{spell(item, inner)}," for prefix, item in items)
    return "\n".join([opening, *lines, indent + closing])
