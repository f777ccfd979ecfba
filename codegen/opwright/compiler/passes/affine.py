"""Finds the integers that go up or down by one with each step along an axis."""

from typing import NamedTuple

from opwright.compiler.forms import functions as fn
from opwright.compiler.forms.leaves import INDEX, constant
from opwright.compiler.ir.expr import Expr
from opwright.compiler.ir.primitive import Primitive

NO_OFFSET = constant(0)
#: For `a op b`: whether it holds for a small `a`, and whether `a == b` is on that side.
SIDES: dict[Primitive, tuple[bool, bool]] = {
    fn.LESS: (True, False),
    fn.LESS_EQUAL: (True, True),
    fn.GREATER: (False, True),
    fn.GREATER_EQUAL: (False, False),
}


class Affine(NamedTuple):
    """The value `sign * index(axis) + offset`. The offset is not typed yet."""

    sign: int
    offset: Expr


def affine_in(node: Expr, axis: str) -> Affine | None:
    sign, offset = 1, NO_OFFSET
    while node.op in (fn.ADD, fn.SUBTRACT, fn.NEGATIVE):
        signs = (sign, sign) if node.op is fn.ADD else (sign, -sign)
        terms = list(zip(node.args, signs[-len(node.args) :], strict=True))
        moving = [term for term in terms if axis in term[0].axes]
        if len(moving) != 1:
            return None
        for term, own in (each for each in terms if each not in moving):
            is_first = offset is NO_OFFSET and own > 0
            offset = term if is_first else (fn.ADD if own > 0 else fn.SUBTRACT)(offset, term)
        node, sign = moving[0]
    return Affine(sign, offset) if node.op is INDEX and node.over == (axis,) else None
