"""Finds a causal mask, beyond which a block of rows needs no column at all.

As in a fused attention, a hidden position then counts as zero even if its operand is NaN.
"""

from collections.abc import Iterator, Sequence
from itertools import permutations
from math import inf

from opwright.base.block_table import Triangle
from opwright.compiler.forms import functions as fn
from opwright.compiler.forms.cast import CAST
from opwright.compiler.forms.contract import DOT
from opwright.compiler.forms.leaves import CONSTANT, INDEX, SIZE, constant
from opwright.compiler.forms.reductions import AMAX, ANY, PEAK, SOFTMAX, SUM
from opwright.compiler.ir.expr import Expr, Number, postorder
from opwright.compiler.ir.primitive import Primitive
from opwright.compiler.passes.affine import SIDES

#: The terms that a reduction can do without.
_IDENTITIES: dict[Primitive, Number] = {
    **dict.fromkeys((SUM, DOT, ANY), 0),
    **dict.fromkeys((AMAX, PEAK, SOFTMAX), -inf),
}
_UNCHANGED = frozenset({fn.DETACH, fn.TO_FLOATING, fn.TO_LONG, CAST})
_ONE = constant(1)

#: The factor of each `index`, each `size` and the number 1 in a sum.
Linear = dict[Expr, int]


def _add_linear(node: Expr, sign: int, total: Linear) -> bool:
    if node.op in (fn.ADD, fn.SUBTRACT, fn.TO_LONG):
        signs = (sign, -sign if node.op is fn.SUBTRACT else sign)
        return all(_add_linear(*pair, total) for pair in zip(node.args, signs, strict=False))
    is_number = node.op is CONSTANT and isinstance(node.value, int)
    term, factor = (_ONE, int(node.value.real)) if is_number else (node, 1)
    total[term] = total.get(term, 0) + sign * factor
    return is_number or node.op in (INDEX, SIZE)


def _readings(test: Expr) -> Iterator[tuple[Triangle, bool]]:
    """Yield each triangle that `test` bounds, with the value that it has outside."""
    (is_less, is_inclusive), terms = SIDES[test.op], Linear()
    if not (_add_linear(test.args[0], 1, terms) and _add_linear(test.args[1], -1, terms)):
        return
    indices = {each.over[0]: factor for each, factor in terms.items() if each.op is INDEX}
    for row, column in permutations(indices) if sorted(indices.values()) == [-1, 1] else ():
        sign = indices[column]  # the test compares `sign * (column - row) + rest` with zero
        offset = -sign * terms.get(_ONE, 0) - (is_inclusive != (sign > 0))
        sizes = sorted((each.name, -sign * n) for each, n in terms.items() if each.op is SIZE)
        yield Triangle(row, column, offset, tuple(sizes)), is_less != (sign > 0)


def _known(node: Expr, args: Sequence[Number | None]) -> Number | None:
    """Return the value of `node` if those of some arguments decide it."""
    op, first, last = node.op, args[0], args[-1]
    if op is fn.WHERE:
        return args[1] if first or args[1] == args[2] else None if first is None else args[2]
    if op in _UNCHANGED and (first in (0, -inf) or op is fn.DETACH):
        return first if not (op is CAST and first) else None
    if op in (fn.MULTIPLY, fn.AND) and 0 in args:
        return 0
    if op in (fn.DIVIDE, fn.NEGATIVE, fn.RELU, fn.TANH) and first == 0:
        return 0
    if op in (fn.MULTIPLY, fn.DIVIDE) and first == -inf and last and 0 < last.real < inf:
        return -inf
    if (op is fn.ADD and -inf in args) or (op is fn.SUBTRACT and first == -inf):
        return -inf
    if op in (fn.ADD, fn.SUBTRACT, fn.OR) and first == last == 0:
        return 0
    if op in (fn.EXP, fn.SIGMOID, fn.RELU, SOFTMAX) and first == -inf:
        return 0
    return not first if op is fn.NOT and isinstance(first, bool) else None


def _hides(roots: Sequence[Expr], triangle: Triangle, test: Expr, outside: bool) -> bool:
    """Whether no result depends on a position at which `test` is `outside`."""
    both, values = {triangle.row, triangle.column}, dict[Expr, Number | None]()
    for node in postorder(roots):
        args = [values[arg] for arg in node.args]
        if node is test or not args:
            values[node] = outside if node is test else node.value if node.op is CONSTANT else None
            continue
        spans = node.axes.union(node.over)
        if triangle.column in node.over or (triangle.row in node.over and both <= spans):
            is_skipped = node.op in _IDENTITIES and _IDENTITIES[node.op] in args
            # The sums along the rows start at zero.
            if not is_skipped or (triangle.row in node.over and node.op not in (SUM, DOT)):
                return False
        values[node] = _known(node, args)
    return not any(both <= root.axes for root in roots)


def triangle_of(roots: Sequence[Expr], order: Sequence[str]) -> Triangle | None:
    tests = (node for node in postorder(roots) if node.op in SIDES and len(node.axes) == 2)
    found = (
        triangle
        for test in tests
        for triangle, outside in _readings(test)
        if triangle.row in order and _hides(roots, triangle, test, outside)
    )
    return next(found, None)
