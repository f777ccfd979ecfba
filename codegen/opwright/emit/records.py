"""The pieces that a table entry is written in."""

from collections.abc import Iterable, Mapping, Set
from dataclasses import dataclass

from opwright.base.names import python_name
from opwright.emit.text import python_literal, python_tuple
from opwright.spec.model import Op


@dataclass(frozen=True, slots=True)
class Field:
    """A keyword argument that has a line for each item."""

    keyword: str
    opening: str
    items: tuple[str, ...]
    closing: str


@dataclass(frozen=True, slots=True)
class Part:
    """A call of one of the classes in base/op_table.py."""

    keyword: str
    type: str
    fields: tuple[Field, ...]
    #: Keyword arguments that fit on a line.
    options: tuple[str, ...]


def mappings(**given: Mapping[str, str]) -> tuple[Field, ...]:
    """Those that are not empty. Their values are Python source."""
    return tuple(
        Field(keyword, "{", tuple(f'"{key}": {value}' for key, value in items.items()), "}")
        for keyword, items in given.items()
        if items
    )


def tuples(**given: Iterable[str]) -> tuple[Field, ...]:
    """Those that are not empty. Their items are Python source."""
    fields = (Field(keyword, "(", tuple(items), ")") for keyword, items in given.items())
    return tuple(each for each in fields if each.items)


def options(**given: object) -> tuple[str, ...]:
    """Those that differ from their defaults, which are all empty or false."""
    return tuple(f"{keyword}={python_literal(value)}" for keyword, value in given.items() if value)


def strings(values: Iterable[str]) -> str:
    return python_tuple(map(python_literal, values))


def literals(values: Mapping[str, object]) -> dict[str, str]:
    return {key: python_literal(value) for key, value in values.items()}


def argument_names(op: Op, chosen: Set[str]) -> tuple[str, ...]:
    return tuple(python_name(each.name) for each in op.arguments if each.name in chosen)
