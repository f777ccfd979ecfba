"""Finds the leaves in which a formula is linear."""

from collections.abc import Iterable, Sequence, Set
from enum import Enum, auto
from itertools import combinations

from opwright.formula.expr import Expr, postorder, tensor

_MOST_TENSORS_FOR_ALL_SETS = 6
_LINEAR_IN_ONE = ("negative", "conj", "real", "imag", "to_floating", "to_complex")
_LINEAR_ALONG_AXES = ("sum", "mean", "centre", "stack", "unstack")


class _Degree(Enum):
    ZERO = auto()  # the number, which is linear in anything
    CONSTANT = auto()
    LINEAR = auto()
    OTHER = auto()


def _of_sum(terms: Iterable[_Degree]) -> _Degree:
    found = set(terms) - {_Degree.ZERO} or {_Degree.ZERO}
    return found.pop() if len(found) == 1 else _Degree.OTHER


def _degree(node: Expr, of_args: Sequence[_Degree], leaves: Set[Expr], rounds: bool) -> _Degree:
    if node.op == "constant" and node.value == 0:
        return _Degree.ZERO
    if node in leaves:
        return _Degree.LINEAR
    varying = [each for each in of_args if each in (_Degree.LINEAR, _Degree.OTHER)]
    if node.op in ("add", "subtract", *_LINEAR_IN_ONE, *_LINEAR_ALONG_AXES):
        return _of_sum(of_args)
    if (rounds and node.op in ("cast", "detach")) or node.op in ("take", "put"):
        return of_args[0] if not any(each in varying for each in of_args[1:]) else _Degree.OTHER
    if node.op == "where" and of_args[0] not in varying:
        return _of_sum(of_args[1:])
    if not varying:
        return _Degree.CONSTANT
    is_scaled = node.op == "multiply" or (node.op == "divide" and of_args[1] not in varying)
    return varying[0] if is_scaled and len(varying) == 1 else _Degree.OTHER


def _degree_of(roots: Sequence[Expr], leaves: Set[Expr], *, rounds: bool) -> _Degree:
    degrees: dict[Expr, _Degree] = {}
    for node in postorder(roots):
        degrees[node] = _degree(node, [degrees[arg] for arg in node.args], leaves, rounds)
    return _of_sum(degrees[root] for root in roots)


def is_linear_in(root: Expr, leaves: Set[Expr]) -> bool:
    """Whether it is linear but for rounding."""
    return _degree_of([root], leaves, rounds=True) in (_Degree.LINEAR, _Degree.ZERO)


def linear_sets(
    formulas: Sequence[Sequence[Expr]], tensors: Sequence[str]
) -> list[tuple[str, ...]]:
    """Return the smallest sets of tensors in which all these elementwise outputs are linear."""
    count = len(tensors)
    sizes = range(1, count + 1) if count <= _MOST_TENSORS_FOR_ALL_SETS else (1, count)
    found: list[tuple[str, ...]] = []
    for names in (chosen for size in sizes for chosen in combinations(tensors, size)):
        is_new, leaves = (
            not any(set(smaller) <= set(names) for smaller in found),
            {*map(tensor, names)},
        )
        if is_new and {_degree_of(each, leaves, rounds=False) for each in formulas} == {
            _Degree.LINEAR
        }:
            found.append(names)
    return found
