"""Finds the sets of tensors in which a formula is linear, so that sums of them may wait."""

from collections.abc import Iterable, Sequence, Set
from enum import Enum, auto
from itertools import combinations

from opwright.formula.expr import Expr, Kind, postorder
from opwright.formula.lower import Program

_MOST_TENSORS_FOR_ALL_SETS = 6
_LINEAR_IN_ONE = ("negative", "conj", "real", "imag", "to_floating", "to_complex")


class _Degree(Enum):
    ZERO = auto()  # the number, which is linear in anything
    CONSTANT = auto()
    LINEAR = auto()
    OTHER = auto()


def _of_sum(terms: Iterable[_Degree]) -> _Degree:
    found = set(terms) - {_Degree.ZERO} or {_Degree.ZERO}
    return found.pop() if len(found) == 1 else _Degree.OTHER


def _degree(node: Expr, of_args: Sequence[_Degree], names: Set[str]) -> _Degree:
    if node.op == "constant" and node.value == 0:
        return _Degree.ZERO
    if node.op == "tensor" and node.name in names:
        return _Degree.LINEAR
    varying = [each for each in of_args if each in (_Degree.LINEAR, _Degree.OTHER)]
    if node.op in ("add", "subtract", *_LINEAR_IN_ONE):
        return _of_sum(of_args)
    if node.op == "where" and of_args[0] not in varying:
        return _of_sum(of_args[1:])
    if not varying:
        return _Degree.CONSTANT
    is_scaled = node.op == "multiply" or (node.op == "divide" and of_args[1] not in varying)
    return varying[0] if is_scaled and len(varying) == 1 else _Degree.OTHER


def _is_linear(program: Program, nodes: Sequence[Expr], names: Set[str]) -> bool:
    degrees: dict[Expr, _Degree] = {}
    for node in nodes:
        degrees[node] = _degree(node, [degrees[arg] for arg in node.args], names)
    return _of_sum(degrees[output] for output in program.outputs) == _Degree.LINEAR


def linear_sets(programs: Iterable[Program], tensors: Sequence[str]) -> list[tuple[str, ...]]:
    """The smallest such sets. Bools have no sums, so their formula does not count."""
    orders = [(each, postorder(each.outputs)) for each in programs if each.typer.kind != Kind.BOOL]
    count = len(tensors)
    sizes = range(1, count + 1) if count <= _MOST_TENSORS_FOR_ALL_SETS else (1, count)
    found: list[tuple[str, ...]] = []
    for names in (chosen for size in sizes for chosen in combinations(tensors, size)):
        is_new = orders and not any(set(smaller) <= set(names) for smaller in found)
        if is_new and all(_is_linear(program, nodes, set(names)) for program, nodes in orders):
            found.append(names)
    return found
