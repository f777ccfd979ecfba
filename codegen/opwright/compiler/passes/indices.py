"""Finds the indices of a formula that must be in range: those whose values `where` uses."""

from dataclasses import dataclass

from opwright.compiler.forms import functions as fn
from opwright.compiler.forms.gather import CHECKED, TAKE
from opwright.compiler.forms.leaves import ATTRIBUTE, FALSE, INPUT, constant, size
from opwright.compiler.forms.topk import TOP
from opwright.compiler.ir.expr import Expr, postorder
from opwright.compiler.passes.lower import Program
from opwright.compiler.passes.usage import conditions_of_use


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


def _implies(condition: Expr, test: Expr) -> bool:
    if condition.op in (fn.AND, fn.OR):
        return (any if condition.op is fn.AND else all)(_implies(n, test) for n in condition.args)
    return condition is test


def used_indices(program: Program) -> list[UsedIndex]:
    typed, found = program.typer.lower, dict[tuple[Expr, str], Expr]()
    for node, is_used in conditions_of_use(program.outputs, (TAKE, CHECKED), typed):
        position, axis = key = node.args[1], node.over[0]
        if position.op in (CHECKED, TOP) and position.over[-1] == axis:
            continue
        counts = fn.AND(is_used, node.args[0]) if node.op is CHECKED else is_used
        found[key] = typed(fn.OR(found.get(key, FALSE), counts))
    indices = []
    for (position, axis), is_used in reversed(found.items()):
        ends = fn.GREATER_EQUAL(position, constant(0)), fn.LESS(position, size(axis))
        if all(_implies(is_used, typed(each)) for each in ends):  # as with `fill`
            continue
        is_outside = fn.OR(fn.LESS(position, constant(0)), fn.GREATER_EQUAL(position, size(axis)))
        indices.append(UsedIndex(position, axis, typed(fn.AND(is_used, is_outside))))
    return indices
