"""Finds the values that a traced formula must compute once, because it tests them for a tie."""

from collections.abc import Sequence

from opwright.compiler.forms import functions as fn
from opwright.compiler.forms.gather import SCATTER_MAX, SCATTER_MIN
from opwright.compiler.forms.reductions import AMAX, AMIN
from opwright.compiler.ir.expr import Expr, dependents, postorder

EXTREMES = AMAX, AMIN, SCATTER_MAX, SCATTER_MIN


def _tests_of(extreme: Expr, nodes: Sequence[Expr]) -> list[Expr]:
    """Return the nodes whose results may hinge on whether an element is the extreme itself."""
    return [
        node
        for node in dependents(nodes, lambda each: each is extreme)
        if not node.axes.isdisjoint(extreme.over)
        and (
            node.op in fn.COMPARISONS
            or (node.op in (fn.SUBTRACT, fn.DIVIDE) and {*node.args} == {extreme, *extreme.args})
        )
    ]


def tied_values(outputs: Sequence[Expr], among: Sequence[Expr] | None = None) -> set[Expr]:
    """Return the values that reach both a maximum or minimum, and a test against it.

    In `v == max(v, over=n)`, that is `v`. If each use computed it anew, no element might be equal.
    Only the extremes `among` count, if that is given.
    """
    nodes, found = postorder(outputs), set[Expr]()
    for extreme in (node for node in (nodes if among is None else among) if node.op in EXTREMES):
        if tests := _tests_of(extreme, nodes):
            sources = set(postorder([extreme]))
            users = postorder(tests, sources.__contains__)
            shared = {arg for user in users for arg in user.args if arg in sources}
            found |= {each for each in shared if not each.axes.isdisjoint(extreme.over)}
    return found
