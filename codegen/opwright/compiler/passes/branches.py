"""Splits a formula at conditions on attributes, so that a kernel skips what a call rules out."""

from dataclasses import dataclass

from opwright.compiler.forms import functions as fn
from opwright.compiler.forms.leaves import FALSE, PRESENT, TRUE
from opwright.compiler.ir.expr import Expr, leaf_names, postorder, substitute
from opwright.compiler.passes.types import Typer

# Each flag doubles the code, so only the first few choose a branch. Later ones compute both sides.
_MAX_FLAGS = 2


@dataclass(frozen=True, slots=True)
class Branch:
    flag: Expr
    then: "Body"
    otherwise: "Body"


#: A tuple has the outputs, which are computed in a straight line.
Body = Branch | tuple[Expr, ...]


def _flag(outputs: tuple[Expr, ...]) -> Expr | None:
    """Find a condition on attributes that decides whether something expensive is computed."""
    expensive: set[Expr] = set()
    for node in (nodes := postorder(outputs)):
        is_call = node.args and not node.uniform
        if is_call and (node.op.cost > 1 or not expensive.isdisjoint(node.args)):
            expensive.add(node)
    for node in reversed(nodes):
        is_flag = node.op is fn.WHERE and node in expensive and node.args[0].uniform
        if is_flag and not leaf_names(node.args[:1], PRESENT):
            flag = node.args[0]
            return flag.args[0] if flag.op is fn.NOT else flag
    return None


def branched(outputs: tuple[Expr, ...], typer: Typer, flags_left: int = _MAX_FLAGS) -> Body:
    flag = _flag(outputs) if flags_left else None
    if flag is None:
        return outputs
    # Numbers are worked out before the branch, so they must keep their guards.
    kept = {node: node for node in postorder(outputs) if node.uniform}

    def given(value: Expr) -> Body:
        known = {**kept, flag: value, fn.NOT(flag): fn.NOT(value)}
        decided = tuple(typer.lower(substitute(each, known)) for each in outputs)
        return branched(decided, typer, flags_left - 1)

    return Branch(flag, given(TRUE), given(FALSE))
