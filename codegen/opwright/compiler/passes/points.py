"""Finds the values that are zero along an axis but for a few positions, as a take's gradient is."""

from collections.abc import Iterator

from opwright.compiler.forms import functions as fn
from opwright.compiler.forms.leaves import CONSTANT, FALSE, index
from opwright.compiler.ir.expr import Expr


def _only_positions(test: Expr, axis: str) -> Iterator[Expr]:
    """Yield the positions along `axis` at which alone the test can hold."""
    if test.op is fn.AND:
        for each in test.args:
            yield from _only_positions(each, axis)
    elif test.op is fn.WHERE and test.args[2] is FALSE:  # as `where=` marks its mask
        yield from _only_positions(test.args[0], axis)
    elif test.op is fn.EQUAL:
        sides = test.args, test.args[::-1]
        yield from (at for own, at in sides if own is index(axis) and axis not in at.axes)


def _is_zero(node: Expr) -> bool:
    bare = node.args[0] if node.op is fn.TO_LONG else node
    return bare.op is CONSTANT and bare.value == 0


def points_along(value: Expr, axis: str) -> list[tuple[Expr, Expr]]:
    """Return terms whose sum it is, each with the one position where it is not zero, if it can."""
    if value.op is fn.ADD:
        first, second = (points_along(each, axis) for each in value.args)
        return [*first, *second] if first and second else []
    if value.op is not fn.WHERE or not _is_zero(value.args[2]):
        return []
    test, inner, zero = value.args
    for position in _only_positions(test, axis):
        return [(value, position)]
    return [(fn.WHERE(test, term, zero), at) for term, at in points_along(inner, axis)]
