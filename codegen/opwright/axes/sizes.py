"""The sizes that a spec states for axes, such as `(t - 1) // stride + 1`."""

import ast
import operator
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from opwright.axes.model import Where
from opwright.axes.syntax import AxesError
from opwright.shapes.plan import ShapeError
from opwright.shapes.symbolic import expect, larger, smaller

#: A number, the name of an axis or an `int` attribute, or an operator with its two operands.
Term = int | str | tuple[str, "Term", "Term"]
Sizes = Mapping[str, Term]

#: `(SAME, a, b)` is a size that is stated twice, as by a formula and by one that it calls.
SAME = "=="

_FUNCTIONS: dict[str, Callable[[Any, Any], Any]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "//": operator.floordiv,
    "%": operator.mod,
    "min": smaller,
    "max": larger,
}
_SYMBOLS = {ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.FloorDiv: "//", ast.Mod: "%"}
_PRECEDENCE = {"+": 1, "-": 1, "*": 2, "//": 2, "%": 2}
_MOST_CHARACTERS = 200
_HINT = "use integers, axes, `int` attributes, `+ - * // %`, `min(a, b)` and `max(a, b)`"


def parse_size(text: str) -> tuple[Term, dict[str, Where]]:
    """Also return where each name is first written."""
    names: dict[str, Where] = {}

    def term(node: ast.expr) -> Term:
        where = node.col_offset, node.end_col_offset or len(text)
        match node:
            case ast.Constant(value=value) if type(value) is int and value < 2**62:
                return value
            case ast.Name(id=name):
                names.setdefault(name, where)
                return name
            case ast.UnaryOp(op=ast.USub(), operand=operand):
                return "-", 0, term(operand)
            case ast.BinOp(left=left, op=op, right=right) if type(op) in _SYMBOLS:
                return _SYMBOLS[type(op)], term(left), term(right)
            case ast.Call(func=ast.Name(id="min" | "max" as name), args=[a, b], keywords=[]):
                return name, term(a), term(b)
        raise AxesError(f"a size cannot have `{text[slice(*where)]}`", _HINT, where)

    if len(text) > _MOST_CHARACTERS or not text.isascii():
        message = f"a size has at most {_MOST_CHARACTERS} characters, all of them ASCII"
        raise AxesError(message, "give a part of it a name of its own", (0, len(text)))
    indent = len(text) - len(text.lstrip())
    line = "(" * indent + text[indent:].replace("\n", " ") + ")" * indent  # keeps the columns
    try:
        tree = ast.parse(line, mode="eval")
    except (SyntaxError, ValueError):
        raise AxesError("this is not integer arithmetic", _HINT, (0, len(text))) from None
    return term(tree.body), names


def size_text(term: Term, above: int = 0) -> str:
    if not isinstance(term, tuple):
        return str(term)
    symbol, left, right = term
    if symbol.isalpha():
        return f"{symbol}({size_text(left)}, {size_text(right)})"
    own = _PRECEDENCE.get(symbol, 0)
    text = f"{size_text(left, own)} {symbol} {size_text(right, own + 1)}"
    return f"({text})" if own < above else text


def parts_of(term: Term) -> Iterator[Term]:
    yield term
    for operand in term[1:] if isinstance(term, tuple) else ():
        yield from parts_of(operand)


def names_in(*terms: Term) -> set[str]:
    return {part for term in terms for part in parts_of(term) if isinstance(part, str)}


def sized_names(sizes: Sizes) -> set[str]:
    """Return the axes that have a stated size, and all the names that those sizes follow from."""
    return names_in(*sizes.values()).union(sizes)


def substituted(term: Term, new: Callable[[str], Term]) -> Term:
    if isinstance(term, tuple):
        return term[0], substituted(term[1], new), substituted(term[2], new)
    return new(term) if isinstance(term, str) else term


def equations(sizes: Sizes) -> list[tuple[str, Term]]:
    """Return each axis with its size. An axis occurs once for each size that is stated for it."""

    def sides(term: Term) -> list[Term]:
        if isinstance(term, tuple) and term[0] == SAME:
            return [*sides(term[1]), *sides(term[2])]
        return [term]

    return [(axis, each) for axis, term in sizes.items() for each in sides(term)]


def add_size(sizes: dict[str, Term], axis: str, term: Term) -> None:
    if (axis, term) not in equations(sizes) and term != axis:
        sizes[axis] = (SAME, sizes[axis], term) if axis in sizes else term


def size_value(axis: str, term: Term, known: Mapping[str, int]) -> int:
    """`known` has all the names in `term`. They may be symbolic."""

    def refuse(cause: str) -> ShapeError:
        values = ", ".join(f"`{name}` is {known[name]}" for name in sorted(names_in(term)))
        stated = f"the size of axis `{axis}`, `{size_text(term)}`,"
        return ShapeError(f"{stated} {cause}" + (f" ({values})" if values else ""))

    def value(part: Term) -> Any:
        if not isinstance(part, tuple):
            return known[part] if isinstance(part, str) else part
        symbol, left, right = part[0], value(part[1]), value(part[2])
        if symbol in ("//", "%") and not expect(right != 0):
            raise refuse("divides by zero")
        return _FUNCTIONS[symbol](left, right)

    size: int = value(term)
    if not expect(size >= 0):
        raise refuse(f"is {size}, which is negative")
    return size


def derived_sizes(sizes: Sizes, known: Mapping[str, int]) -> dict[str, int]:
    """Return `known`, with each further size that follows from it."""
    found, stated = dict(known), equations(sizes)
    for axis, term in stated * len(sizes):
        if axis not in found and found.keys() >= names_in(term):
            found[axis] = size_value(axis, term, found)
    return found
