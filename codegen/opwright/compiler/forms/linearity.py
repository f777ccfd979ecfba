"""Finds the leaves in which a graph is linear, from the rule `linear_in` of each primitive."""

from collections.abc import Container, Iterable, Sequence, Set
from enum import Enum, auto
from itertools import combinations

from opwright.compiler.forms.leaves import CONSTANT
from opwright.compiler.ir.expr import Expr, postorder
from opwright.compiler.ir.primitive import Primitive

_MOST_LEAVES_FOR_ALL_SETS = 6


class _Degree(Enum):
    ZERO = auto()  # the number, which is linear in anything
    CONSTANT = auto()
    LINEAR = auto()
    OTHER = auto()


def linear_group(node: Expr, varying: Container[Expr]) -> tuple[int, ...]:
    """Return the group that has all the `varying` arguments and in which the node is linear."""
    positions = {at for at, arg in enumerate(node.args) if arg in varying}
    return next((group for group in node.op.linear_in(node) if positions <= set(group)), ())


def _of_sum(terms: Iterable[_Degree]) -> _Degree:
    found = set(terms) - {_Degree.ZERO} or {_Degree.ZERO}
    return found.pop() if len(found) == 1 else _Degree.OTHER


def _degree(roots: Sequence[Expr], leaves: Set[Expr], also: Container[Primitive]) -> _Degree:
    degrees, varying = dict[Expr, _Degree](), set(leaves)
    for node in postorder(roots):
        if not node.args:
            is_zero = node.op is CONSTANT and node.value == 0
            degrees[node] = (
                _Degree.LINEAR if node in leaves else _Degree.ZERO if is_zero else _Degree.CONSTANT
            )
        elif group := (0,) if node.op in also else linear_group(node, varying):
            degrees[node] = _of_sum(degrees[node.args[at]] for at in group)
        else:
            degrees[node] = _Degree.CONSTANT if varying.isdisjoint(node.args) else _Degree.OTHER
        if degrees[node] in (_Degree.LINEAR, _Degree.OTHER):
            varying.add(node)
    return _of_sum(degrees[root] for root in roots)


def is_linear_in(root: Expr, leaves: Set[Expr], also: Container[Primitive]) -> bool:
    """`also` has more primitives that count as linear, although they round."""
    return _degree([root], leaves, also) in (_Degree.LINEAR, _Degree.ZERO)


def linear_sets(
    formulas: Sequence[Sequence[Expr]], leaves: Sequence[Expr]
) -> list[tuple[Expr, ...]]:
    """Return the smallest sets of these leaves in which all outputs of all formulas are linear."""
    count = len(leaves)
    sizes = range(1, count + 1) if count <= _MOST_LEAVES_FOR_ALL_SETS else (1, count)
    found: list[tuple[Expr, ...]] = []
    for chosen in (each for size in sizes for each in combinations(leaves, size)):
        is_new = not any(set(smaller) <= set(chosen) for smaller in found)
        if is_new and {_degree(each, set(chosen), ()) for each in formulas} == {_Degree.LINEAR}:
            found.append(chosen)
    return found
