"""Finds the indices of a formula that must be in range: those whose values `where` uses."""

from dataclasses import dataclass

from opwright.compiler.forms import functions as fn
from opwright.compiler.forms.gather import CHECKED, REFUSED, TAKE
from opwright.compiler.forms.leaves import ATTRIBUTE, FALSE, INPUT, constant, size
from opwright.compiler.forms.topk import TOP
from opwright.compiler.ir.expr import Expr, postorder
from opwright.compiler.passes.lower import Program
from opwright.compiler.passes.usage import conditions_of_use, implies


@dataclass(frozen=True, slots=True)
class UsedIndex:
    position: Expr
    axis: str
    #: Whether it is used, and out of range.
    is_wrong: Expr

    @property
    def subject(self) -> str:
        """What an error calls it."""
        leaves = [n for n in postorder([self.position]) if n.op in (INPUT, ATTRIBUTE)]
        names = " and ".join(dict.fromkeys(f"`{each.name}`" for each in leaves))
        return f"an index from {names}" if names else "an index"


def used_indices(program: Program) -> list[UsedIndex]:
    typed, found = program.typer.lower, dict[tuple[Expr, str], Expr]()
    for node, is_used in conditions_of_use(program.outputs, (TAKE, CHECKED, REFUSED), typed):
        position, axis = key = node.args[1], node.over[0]
        if is_used is FALSE or (position.op in (CHECKED, TOP) and position.over[-1] == axis):
            continue
        counts = is_used if node.op is TAKE else fn.AND(is_used, node.args[0])
        found[key] = typed(fn.OR(found.get(key, FALSE), counts))
    indices = []
    for (position, axis), is_used in reversed(found.items()):
        ends = fn.GREATER_EQUAL(position, constant(0)), fn.LESS(position, size(axis))
        if all(implies(is_used, typed(each)) for each in ends):  # as with `fill`
            continue
        is_outside = fn.OR(fn.LESS(position, constant(0)), fn.GREATER_EQUAL(position, size(axis)))
        indices.append(UsedIndex(position, axis, typed(fn.AND(is_used, is_outside))))
    return indices
