"""Splits a formula at conditions on attributes, so that a kernel skips what a call rules out."""

from dataclasses import dataclass

from opwright.formula.expr import FALSE, TRUE, Expr, call, postorder, substitute
from opwright.formula.functions import lookup
from opwright.formula.lower import leaf_names
from opwright.formula.typer import Typer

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
        if is_call and (lookup(node.op).cost > 1 or not expensive.isdisjoint(node.args)):
            expensive.add(node)
    for node in reversed(nodes):
        is_flag = node.op == "where" and node in expensive and node.args[0].uniform
        if is_flag and not leaf_names(node.args[:1], "present"):
            flag = node.args[0]
            return flag.args[0] if flag.op == "bitwise_not" else flag
    return None


def branched(outputs: tuple[Expr, ...], typer: Typer, flags_left: int = _MAX_FLAGS) -> Body:
    flag = _flag(outputs) if flags_left else None
    if flag is None:
        return outputs
    # Numbers are worked out before the branch, so they must keep their guards.
    kept = {node: node for node in postorder(outputs) if node.uniform}

    def given(value: Expr) -> Body:
        known = {**kept, flag: value, call("bitwise_not", flag): call("bitwise_not", value)}
        decided = tuple(typer.lower(substitute(each, known)) for each in outputs)
        return branched(decided, typer, flags_left - 1)

    return Branch(flag, given(TRUE), given(FALSE))
