"""Finds the options under which each value of a formula is used, so that a call skips the rest."""

from collections.abc import Iterator, Sequence

from opwright.formula.expr import Expr, Kind, postorder
from opwright.formula.typer import Typer

#: Conditions that attributes alone decide, each with the value that it must have.
Demand = frozenset[tuple[Expr, bool]]

ALWAYS: Demand = frozenset()
# For integers these raise at a zero, which is what a value reads as if it was skipped.
_DIVISIONS = frozenset({"floor_divide", "remainder", "fmod"})


def _implied(condition: Expr, holds: bool) -> Iterator[tuple[Expr, bool]]:
    if condition.op == ("bitwise_and" if holds else "bitwise_or"):
        for each in condition.args:
            yield from _implied(each, holds)
    elif condition.op == "bitwise_not":
        yield from _implied(condition.args[0], not holds)
    elif condition.uniform:
        yield condition, holds


def demands_of(roots: Sequence[Expr], typer: Typer) -> dict[Expr, Demand]:
    """Unless all of its demand is met, no result depends on a node."""
    found = dict.fromkeys(roots, ALWAYS)
    for node in reversed(postorder(roots, lambda node: node.uniform)):
        own = found[node]
        asked = [own] * len(node.args)
        if node.op == "where":
            asked[1:] = (own.union(_implied(node.args[0], holds)) for holds in (True, False))
        elif node.op in _DIVISIONS and typer.kind_of(node) == Kind.INTEGER:
            asked = [ALWAYS] * len(node.args)
        for arg, demand in zip(node.args, asked, strict=True):
            found[arg] = found.get(arg, demand) & demand
    return found
