"""Evaluates a typed elementwise formula on Python floats, so that `check` can compare two."""

import math
import operator
from collections.abc import Callable, Mapping
from typing import Any

from opwright.formula.expr import Expr, postorder

_OPERATORS = {
    "add": "add",
    "subtract": "sub",
    "multiply": "mul",
    "divide": "truediv",
    "negative": "neg",
    "floor_divide": "floordiv",
    "remainder": "mod",
    "equal": "eq",
    "not_equal": "ne",
    "less": "lt",
    "less_equal": "le",
    "greater": "gt",
    "greater_equal": "ge",
    "bitwise_and": "and_",
    "bitwise_or": "or_",
    "bitwise_xor": "xor",
    "bitwise_not": "not_",
}
# The others have their names in `math`.
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, own) for name, own in _OPERATORS.items()},
    **dict.fromkeys(("cast", "detach", "rounded", "to_floating"), float),
    **dict.fromkeys(("to_integer", "to_long", "truncated"), int),
    "abs": abs,
    "clamp": lambda x, low, high: min(max(x, low), high),
    "exp2": lambda x: 2.0**x,
    "maximum": max,
    "minimum": min,
    "relu": lambda x: max(x, 0.0),
    "round": round,
    "rsqrt": lambda x: 1 / math.sqrt(x),
    "sigmoid": lambda x: math.exp(min(x, 0)) / (1 + math.exp(-abs(x))),
    "sign": lambda x: (x > 0) - (x < 0),
    "where": lambda condition, a, b: a if condition else b,
}


def _leaf(node: Expr, arguments: Mapping[str, Any]) -> Any:
    given = arguments.get(node.name)
    if node.op == "constant":
        return node.value
    if node.op == "present":
        return given is not None
    return given == node.text if node.op == "matches" else given or 0


def value_at(root: Expr, arguments: Mapping[str, Any]) -> float:
    """Return NaN where Python has no value, as for an overflow or outside a function's domain."""
    values: dict[Expr, Any] = {}
    for node in postorder([root]):
        if not node.args:
            values[node] = _leaf(node, arguments)
            continue
        try:
            function = _FUNCTIONS.get(node.op) or getattr(math, node.op)
            values[node] = function(*(values[arg] for arg in node.args))
        except (ArithmeticError, AttributeError, TypeError, ValueError):
            values[node] = math.nan
    return math.nan if isinstance(values[root], complex) else float(values[root])
