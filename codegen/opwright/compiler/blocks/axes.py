"""Chooses the axes along which a call may work in blocks."""

from collections.abc import Iterable, Sequence, Set

from opwright.compiler.forms.contract import after_products, is_matrix_product
from opwright.compiler.forms.gather import SCATTERS, TAKE
from opwright.compiler.forms.put import PUT
from opwright.compiler.forms.reductions import ARGMAX, ARGMIN, SOFTMAX
from opwright.compiler.forms.scan import scans_in
from opwright.compiler.forms.topk import TOP
from opwright.compiler.ir.expr import Expr, dependents, postorder
from opwright.compiler.ir.primitive import Role, axes_with


def _revisited(roots: Sequence[Expr]) -> set[str]:
    """Return the axes along which a whole product is reduced and walked again, as in a softmax."""
    nodes, found = postorder(roots), set[str]()
    shapes = [node.axes for node in nodes if is_matrix_product(node)]
    for node in (each for each in after_products(roots) if not is_matrix_product(each)):
        reduced = axes_with(Role.REDUCED, node)
        if node.op in (SOFTMAX, ARGMAX, ARGMIN):
            found |= reduced
        elif reduced - found and any(each <= node.axes | reduced for each in shapes):
            later = dependents(nodes, {node}.__contains__)
            found |= {axis for each in later for axis in reduced & each.axes}
    return found


def block_axes(roots: Sequence[Expr], order: Iterable[str], whole: Set[str]) -> list[str]:
    """Return, in `order`, the axes that the kernels lose little by, and none of `whole`.

    If that leaves a product with no free axis, as a softmax along both does, it gets one anyway.
    """
    nodes = postorder(roots)
    fixed = {axis for node in nodes for axis in axes_with(Role.WHOLE, node)}
    fixed.update(node.over[0] for node in scans_in(roots))  # blocks pass on no carry
    fixed.update(*(node.over for node in nodes if node.op is TOP))
    allowed = [a for a in order if a not in whole and a not in fixed and not a.isdigit()]
    taken = {node.over[0] for node in nodes if node.op in (TAKE, PUT, *SCATTERS)}
    chosen = set(allowed) - _revisited(roots) - taken
    for node in filter(is_matrix_product, nodes):
        free = node.args[0].axes ^ node.args[1].axes
        if chosen.isdisjoint(free):
            chosen.update([axis for axis in allowed if axis in free][:1])
    return [axis for axis in allowed if axis in chosen]
