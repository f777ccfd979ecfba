"""Finds the sums that are matrix products, and so are far faster as a `dot`."""

from collections.abc import Iterator, Sequence
from itertools import combinations

from opwright.compiler.forms import functions as fn
from opwright.compiler.forms.reductions import MEAN, SUM
from opwright.compiler.ir.expr import Expr, postorder


def _is_two_sided(node: Expr) -> bool:
    """Whether two factors share a summed axis, and no factor has the free axes of both."""
    parts = postorder(node.args, lambda each: each.op is not fn.MULTIPLY)
    factors = {arg.axes for each in parts for arg in each.args if arg.op is not fn.MULTIPLY}
    return any(
        (a & b).intersection(node.over)
        and (a - b) & node.axes
        and (b - a) & node.axes
        and not any(each >= (a ^ b) & node.axes for each in factors)
        for a, b in combinations(factors, 2)
    )


def slow_products(roots: Sequence[Expr]) -> Iterator[Expr]:
    return (node for node in postorder(roots) if node.op in (SUM, MEAN) and _is_two_sided(node))
