"""Finds the indices of a formula that must be in range: those whose values `where` uses."""

from dataclasses import dataclass

from opwright.formula.expr import (
    TRUE,
    Expr,
    along,
    call,
    constant,
    index,
    postorder,
    size,
    unstacked,
)
from opwright.formula.lower import Program


@dataclass(frozen=True, slots=True)
class UsedIndex:
    position: Expr
    axis: str
    #: Whether it is used, and out of range.
    is_wrong: Expr

    @property
    def subject(self) -> str:
        """What an error calls it."""
        leaves = [n for n in postorder([self.position]) if n.op in ("tensor", "attribute")]
        names = " and ".join(dict.fromkeys(f"`{each.name}`" for each in leaves))
        return f"an index from {names}" if names else "an index"


def _uses(node: Expr, used: Expr) -> list[Expr]:
    """Return the condition under which each argument is used, given that of `node`."""
    if node.op == "where":
        test = node.args[0]
        return [used, *(call("bitwise_and", used, t) for t in (test, call("bitwise_not", test)))]
    if node.op == "stack":
        return [unstacked(used, node.over[0], position) for position in range(len(node.args))]
    # Inside a reduction, the name of its axis means another loop.
    shadowed = used.axes.intersection(node.over)
    inside = along("any", used, over=shadowed) if shadowed else used
    if node.op == "unstack":
        inside = call(
            "bitwise_and", inside, call("equal", index(node.over[0]), constant(node.value))
        )
    return [inside, *[used] * (len(node.args) - 1)]


def used_indices(program: Program) -> list[UsedIndex]:
    nodes, typed = postorder(program.outputs), program.typer.lower
    leads_to_take: set[Expr] = set()
    for node in nodes:
        if node.op == "take" or not leads_to_take.isdisjoint(node.args):
            leads_to_take.add(node)
    used = dict.fromkeys(program.outputs, TRUE)
    found: dict[tuple[Expr, str], Expr] = {}

    def either(old: Expr | None, new: Expr) -> Expr:
        return typed(call("bitwise_or", old, new) if old else new)

    for node in filter(leads_to_take.__contains__, reversed(nodes)):
        if node.op == "take":
            key = (node.args[1], node.over[0])
            found[key] = either(found.get(key), used[node])
        for arg, condition in zip(node.args, _uses(node, used[node]), strict=True):
            if arg in leads_to_take:
                used[arg] = either(used.get(arg), condition)
    indices = []
    for (position, axis), is_used in reversed(found.items()):
        below, above = (
            call("less", position, constant(0)),
            call("greater_equal", position, size(axis)),
        )
        is_wrong = call("bitwise_and", is_used, call("bitwise_or", below, above))
        indices.append(UsedIndex(position, axis, typed(is_wrong)))
    return indices
