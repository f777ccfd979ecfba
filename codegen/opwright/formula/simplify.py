"""Rewrites of typed calls that keep their values, up to rounding."""

import operator
from collections.abc import Callable
from typing import Any

from opwright.formula.expr import FALSE, TRUE, Expr, Kind, call, constant
from opwright.formula.syntax.parse import expand

_FOLDS: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "negative": operator.neg,
    "equal": operator.eq,
    "not_equal": operator.ne,
    "less": operator.lt,
    "greater": operator.gt,
    "to_integer": int,
    "to_floating": float,
    "to_complex": complex,
}

_IDENTITIES = {"multiply": (constant(1), constant(1.0)), "add": (constant(0), constant(-0.0))}

# torch treats the same exponents specially.
_POWERS: dict[complex, str] = {
    1: "x",
    2: "x * x",
    3: "x * x * x",
    0.5: "sqrt(x)",
    -0.5: "rsqrt(x)",
    -1: "1 / x",
    -2: "1 / (x * x)",
}


def simplify(node: Expr, kind: Kind) -> Expr:
    """A cheaper form of `node`, or `node` itself. `kind` is that of its arguments."""
    op, args = node.op, node.args
    if op == "equal" and node.uniform:  # as for a position along a stacked axis
        args = tuple(arg.args[0] if arg.op == "to_long" else arg for arg in args)
    if op in _FOLDS and all(arg.op == "constant" for arg in args):
        value = _FOLDS[op](*(arg.value for arg in args))
        is_lossy = (
            op == "to_floating" and value != args[0].value
        )  # formula/mixed.py needs the digits
        return (
            node
            if is_lossy or (isinstance(value, int) and abs(value) >= 2**63)
            else constant(value)
        )
    if op == "where" and (args[0].op == "constant" or args[1] is args[2]):
        return args[2] if args[0] is FALSE else args[1]
    if op == "pow" and args[1].op == "constant" and args[1].value in _POWERS:
        return expand(_POWERS[args[1].value], args)
    if op in _IDENTITIES:
        for one, other in (args, args[::-1]):
            if one in _IDENTITIES[op]:
                return other
    if op == "add" and all(each.op == "stack" and each.over == args[0].over for each in args):
        pairs = zip(args[0].args, args[1].args, strict=True)
        return args[0].with_args(call("add", *pair) for pair in pairs)
    if op == "unstack" and args[0].op == "stack" and args[0].over == node.over:
        return args[0].args[int(node.value.real)]
    if (op == "unstack" and node.over[0] not in args[0].axes) or (op == "detach" and node.uniform):
        return args[0]
    if op == "add":
        for one, other in (args, args[::-1]):
            if other.op == "negative":
                return call("subtract", one, *other.args)
    return _simplify_logic(node) if kind == Kind.BOOL else node


def _simplify_logic(node: Expr) -> Expr:
    op, args = node.op, node.args
    if op == "bitwise_not" and args[0].op == "constant":
        return constant(not args[0].value)
    if op == "bitwise_not" and args[0].op == op:
        return args[0].args[0]
    if op in ("bitwise_and", "bitwise_or"):
        neutral, decisive = (TRUE, FALSE) if op == "bitwise_and" else (FALSE, TRUE)
        for one, other in (args, args[::-1]):
            if one is neutral or one is other:
                return other
            if one is decisive or one is call("bitwise_not", other):
                return decisive
    return node
