"""Finds the integers that go up or down evenly along an axis."""

from collections.abc import Iterable
from typing import NamedTuple

from opwright.compiler.forms import functions as fn
from opwright.compiler.forms.leaves import constant, index
from opwright.compiler.ir.expr import Expr
from opwright.compiler.ir.frame import Frame
from opwright.compiler.ir.primitive import Primitive

NO_OFFSET, UNIT_STEP = constant(0), constant(1)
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


def _moving_part(node: Expr, axis: str) -> tuple[Expr, Affine] | None:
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
    return node, Affine(sign, offset)


def affine_in(node: Expr, axis: str) -> Affine | None:
    found = _moving_part(node, axis)
    return found[1] if found and found[0] is index(axis) else None


def stepped_in(node: Expr, axis: str) -> tuple[Expr, Expr] | None:
    """Return the step and the offset, neither typed yet, of `index(axis) * step + offset`."""
    if not (found := _moving_part(node, axis)) or found[1].sign < 0:
        return None
    moving, (_, offset) = found
    factors = moving.args if moving.op is fn.MULTIPLY else (moving, UNIT_STEP)
    steps = (step for own, step in (factors, factors[::-1]) if own is index(axis))
    return next(((step, offset) for step in steps if axis not in step.axes), None)


def _is_even(position: Expr, axis: str) -> bool:
    return bool(affine_in(position, axis) or stepped_in(position, axis))


def longest_axes(position: Expr, among: Iterable[str], frame: Frame) -> list[str]:
    """Of the axes that move a position evenly, guess those along which its window slides.

    The others are the window's own. An output's gradient lacks them, and a weight has fewer dims.
    """

    def length(axis: str) -> tuple[bool, int]:
        given = (
            (name.endswith("_grad") and name in frame.inputs, len(axes))
            for name, axes in {**frame.inputs, **frame.outputs}.items()
            if axis in axes
        )
        return max(given, default=(False, 0))

    even = [a for a in sorted(position.axes.intersection(among)) if _is_even(position, a)]
    return [axis for axis in even if length(axis) == max(map(length, even))]
