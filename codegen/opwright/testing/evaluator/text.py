"""Reads the text of a formula for the evaluator, and finds what it mentions."""

import ast
import keyword
import re
from collections.abc import Mapping
from functools import cache
from typing import Any

from opwright.axes.model import ELLIPSIS
from opwright.base.types import Family
from opwright.compiler.ir.expr import Kind
from opwright.spec.model import Op
from opwright.testing.evaluator.functions import ALIASES, FUNCTIONS
from opwright.testing.evaluator.named_axes import REDUCTIONS

#: An op of the library may have one of these names. Then a built-in call has `over=`, or is bare.
_YIELDING = {
    *("prod", "dot", "put", "topk", "uniform", "normal", "bitcast"),
    *("scan", "cumsum", "cumprod", "cummax", "cummin", "logcumsumexp"),
}
_BUILT_IN = {*FUNCTIONS, *ALIASES, *REDUCTIONS, "cast", "index", "size", "take", "stack", "unstack"}
_SYNTAX = {"and", "or", "not", "if", "else", "is", "None", "True", "False"}
# A name that is a keyword of Python gets this suffix while it is parsed.
_ESCAPE = "__keyword"


@cache
def _parse(text: str, escaped: frozenset[str]) -> list[ast.stmt]:
    words = r"""#.*|"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'|\w+"""
    return ast.parse(re.sub(words, lambda m: m[0] + _ESCAPE * (m[0] in escaped), text)).body


def statements_of(op: Op, kind: Kind) -> list[ast.stmt]:
    assert op.formula
    formula = op.formula.formulas.get(kind) or next(iter(op.formula.formulas.values()))
    has_strings = any(each.type.family is Family.STRING for each in op.arguments)
    syntax = {*_SYNTAX, *["in"] * has_strings} - {*op.passable, *op.outputs_by_name}
    return _parse(formula.text, frozenset(keyword.kwlist) - syntax)


def name_of(node: ast.expr) -> str:
    """Return the name of a value, a function or an axis."""
    return ELLIPSIS if isinstance(node, ast.Constant) else ast.unparse(node).removesuffix(_ESCAPE)


def called_by(node: ast.Call, library: Mapping[str, Op]) -> tuple[str, bool]:
    """Return the name of the function, and whether it is built in."""
    prefix, _, name = name_of(node.func).rpartition(".")
    is_known = name in _BUILT_IN
    if name in _YIELDING:
        is_bare = not (node.args or node.keywords)
        is_known = name not in library or is_bare or "over" in keywords_of(node)
    return name, prefix == "builtin" or (not prefix and is_known)


def names_in(node: ast.expr) -> list[str]:
    return list(map(name_of, node.elts if isinstance(node, ast.Tuple | ast.List) else [node]))


def keywords_of(node: ast.Call) -> dict[str, ast.expr]:
    return {str(each.arg).removesuffix(_ESCAPE): each.value for each in node.keywords}


def renaming_in(callee: Op, call: ast.Call) -> dict[str, list[str]]:
    """Return the caller's axes for each axis that the option `axes=` of a call names."""
    node = None if "axes" in callee.passable else keywords_of(call).get("axes")
    if isinstance(node, ast.Dict):
        return {name_of(k): names_in(v) for k, v in zip(node.keys, node.values, strict=True) if k}
    pairs = keywords_of(node).items() if isinstance(node, ast.Call) else ()
    return {axis: names_in(value) for axis, value in pairs}


def is_requirement(statement: ast.stmt, library: Mapping[str, Op]) -> bool:
    is_call = isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Call)
    return is_call and ast.unparse(statement).startswith("require(") and "require" not in library


def axes_over(node: ast.Call) -> list[str]:
    return names_in(keywords_of(node)["over"])


def callee_of(node: ast.AST, library: Mapping[str, Op]) -> Op | None:
    if not isinstance(node, ast.Call) or called_by(node, library)[1]:
        return None
    callee = library.get(called_by(node, library)[0])
    callee = callee and (callee.keyed or callee)
    return callee if callee and callee.formula else None


def literals_in(op: Op, library: Mapping[str, Op], kind: Kind, *types: type) -> list[Any]:
    """Return the literals of these types in the formula, and in the formulas that it calls."""
    found = []
    lines = (line for line in statements_of(op, kind) if not is_requirement(line, library))
    for node in (node for line in lines for node in ast.walk(line)):
        if isinstance(node, ast.Constant) and type(node.value) in types:
            found.append(node.value)
        elif callee := callee_of(node, library):
            found += literals_in(callee, library, kind, *types)
    return found


def taken_axes(op: Op, library: Mapping[str, Op], kind: Kind) -> list[str]:
    found = []
    for node in (node for line in statements_of(op, kind) for node in ast.walk(line)):
        if isinstance(node, ast.Call) and (callee := callee_of(node, library)):
            renamed = renaming_in(callee, node)
            found += [renamed.get(axis, [axis])[0] for axis in taken_axes(callee, library, kind)]
        elif isinstance(node, ast.Call) and called_by(node, library)[0] in ("take", "put"):
            found += axes_over(node)
        elif isinstance(node, ast.Call) and "by" in (keywords := keywords_of(node)):
            found += names_in(keywords["into"])
    return found
