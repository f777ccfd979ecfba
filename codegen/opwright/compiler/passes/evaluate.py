"""Computes typed elementwise graphs on Python's numbers, with floats as doubles."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from opwright.compiler.forms.cast import CAST
from opwright.compiler.forms.leaves import ATTRIBUTE, CONSTANT, INPUT, MATCHES, PRESENT, SIZE
from opwright.compiler.forms.pointwise import Pointwise
from opwright.compiler.ir.expr import Expr, postorder


def evaluated(node: Expr, args: Sequence[Any], arguments: Mapping[str, Any]) -> Any:
    """`arguments` has the attributes, an element of each tensor, and the size of each axis."""
    if isinstance(node.op, Pointwise):
        return node.op.evaluate(*args)
    given = arguments.get(node.name)
    if node.op in (PRESENT, MATCHES):
        return given is not None if node.op is PRESENT else given == node.text
    if node.op is CAST:  # the caller rounds it, if it knows the dtype
        return args[0]
    assert node.op in (CONSTANT, ATTRIBUTE, SIZE, INPUT), f"`{node.op}` needs a loop"
    return node.value if node.op is CONSTANT else given or 0


def value_at(root: Expr, arguments: Mapping[str, Any]) -> float:
    """Return NaN where there is no real value, as for a division of integers by zero."""
    values: dict[Expr, Any] = {}
    for node in postorder([root]):
        try:
            values[node] = evaluated(node, [values[arg] for arg in node.args], arguments)
        except (ArithmeticError, TypeError, ValueError):
            values[node] = math.nan
    return math.nan if isinstance(values[root], complex) else float(values[root])
