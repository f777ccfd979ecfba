"""Reads the text of a formula for the evaluator, and finds what it mentions."""

import ast
import keyword
import re
from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any

from opwright.axes.model import ELLIPSIS
from opwright.base.types import Family
from opwright.compiler.ir.expr import Kind
from opwright.spec.model import Op
from opwright.testing.evaluator.functions import (
    ALIASES,
    FUNCTIONS,
)
from opwright.testing.evaluator.named_axes import REDUCTIONS

_BUILT_IN = {*FUNCTIONS, *ALIASES, *REDUCTIONS, "cast", "index", "size", "take", "stack", "unstack"}
_SYNTAX = {"and", "or", "not", "if", "else", "is", "None", "True", "False"}
# A name that is a keyword of Python gets this suffix while it is parsed.
ESCAPE = "__keyword"


@cache
def _parse(text: str, escaped: frozenset[str]) -> list[ast.stmt]:
    words = r"""#.*|"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'|\w+"""
    return ast.parse(re.sub(words, lambda m: m[0] + ESCAPE * (m[0] in escaped), text)).body


def statements_of(op: Op, kind: Kind) -> list[ast.stmt]:
    assert op.formula
    formula = op.formula.formulas.get(kind) or next(iter(op.formula.formulas.values()))
    has_strings = any(each.type.family is Family.STRING for each in op.arguments)
    syntax = {*_SYNTAX, *["in"] * has_strings} - {*op.passable, *op.outputs_by_name}
    return _parse(formula.text, frozenset(keyword.kwlist) - syntax)


def name_of(node: ast.expr) -> str:
    """Of a value, a function or an axis."""
    return ELLIPSIS if isinstance(node, ast.Constant) else ast.unparse(node).removesuffix(ESCAPE)


def called_by(node: ast.Call) -> tuple[str, bool]:
    """Return the name of the function, and whether it is built in."""
    prefix, _, name = name_of(node.func).rpartition(".")
    return name, prefix == "builtin" or (not prefix and name in _BUILT_IN)


def _axis_names(node: ast.expr) -> list[str]:
    return list(map(name_of, node.elts if isinstance(node, ast.Tuple | ast.List) else [node]))


def renaming_in(node: ast.expr) -> dict[str, list[str]]:
    """For the `axes=` of a call."""
    if isinstance(node, ast.Dict):
        return {
            name_of(k): _axis_names(v) for k, v in zip(node.keys, node.values, strict=True) if k
        }
    assert isinstance(node, ast.Call)
    return {str(k.arg).removesuffix(ESCAPE): _axis_names(k.value) for k in node.keywords}


def options_of(callee: Op, node: ast.Call) -> dict[str, ast.expr]:
    """Return the keywords of a call that are no arguments of the callee."""
    given = {str(each.arg).removesuffix(ESCAPE): each.value for each in node.keywords}
    return {key: value for key, value in given.items() if key not in callee.passable}


def is_requirement(statement: ast.stmt, library: Mapping[str, Op]) -> bool:
    is_call = isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Call)
    return is_call and ast.unparse(statement).startswith("require(") and "require" not in library


def axes_over(node: ast.Call) -> list[str]:
    return _axis_names(node.keywords[0].value)


def callee_of(node: ast.AST, library: Mapping[str, Op]) -> Op | None:
    if not isinstance(node, ast.Call) or called_by(node)[1]:
        return None
    callee = library.get(called_by(node)[0])
    return callee if callee and callee.formula else None


def _nodes(op: Op, library: Mapping[str, Op], kind: Kind) -> Iterator[ast.AST]:
    """Yield those of the formula, and of the formulas that it calls."""
    lines = (line for line in statements_of(op, kind) if not is_requirement(line, library))
    for node in (node for line in lines for node in ast.walk(line)):
        yield node
        if callee := callee_of(node, library):
            yield from _nodes(callee, library, kind)


def taken_axes(op: Op, library: Mapping[str, Op], kind: Kind) -> list[str]:
    found = []
    for node in (node for line in statements_of(op, kind) for node in ast.walk(line)):
        if isinstance(node, ast.Call) and (callee := callee_of(node, library)):
            options = options_of(callee, node)
            renamed = renaming_in(options["axes"]) if "axes" in options else {}
            found += [renamed.get(axis, [axis])[0] for axis in taken_axes(callee, library, kind)]
        elif isinstance(node, ast.Call) and called_by(node)[0] == "take":
            found += axes_over(node)
    return found


def _literals(op: Op, library: Mapping[str, Op], kind: Kind) -> list[Any]:
    return [node.value for node in _nodes(op, library, kind) if isinstance(node, ast.Constant)]


def tested_strings(op: Op, library: Mapping[str, Op], kind: Kind) -> list[str]:
    return [each for each in _literals(op, library, kind) if isinstance(each, str)]


def numbers_in(op: Op, library: Mapping[str, Op], kind: Kind) -> list[float]:
    return [each for each in _literals(op, library, kind) if type(each) in (int, float)]
